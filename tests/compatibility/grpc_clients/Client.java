// Calls the server at the first argument with grpc-java, and exits with 1 at the first wrong answer.
// The imports are those of programs that were written for Triton.

import com.google.common.util.concurrent.ListenableFuture;
import com.google.protobuf.ByteString;
import inference.GRPCInferenceServiceGrpc;
import inference.GrpcService.InferTensorContents;
import inference.GrpcService.ModelConfigRequest;
import inference.GrpcService.ModelInferRequest;
import inference.GrpcService.ModelInferRequest.InferInputTensor;
import inference.GrpcService.ModelInferResponse;
import inference.GrpcService.ModelStreamInferResponse;
import inference.GrpcService.ServerLiveRequest;
import inference.ModelConfigOuterClass.DataType;
import inference.ModelConfigOuterClass.ModelConfig;
import io.grpc.ManagedChannel;
import io.grpc.ManagedChannelBuilder;
import io.grpc.Status;
import io.grpc.StatusRuntimeException;
import io.grpc.stub.StreamObserver;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import java.util.stream.IntStream;

public class Client {
  static void check(boolean condition, String what) {
    if (!condition) throw new AssertionError(what);
  }

  static ModelInferRequest request(String model, int size) {
    ByteBuffer tensor = ByteBuffer.allocate(4 * size).order(ByteOrder.LITTLE_ENDIAN);
    IntStream.range(0, size).forEach(tensor::putFloat);
    return ModelInferRequest.newBuilder()
        .setModelName(model)
        .addInputs(InferInputTensor.newBuilder().setName("x").setDatatype("FP32").addShape(size))
        .addRawInputContents(ByteString.copyFrom(tensor.array()))
        .build();
  }

  static List<ModelInferRequest> requests() {
    IntStream sizes = IntStream.concat(IntStream.of(16, 150_528, 1, 2_000_000), IntStream.range(1, 100));
    return sizes.mapToObj(size -> request("echo", size)).toList();
  }

  static void checkEcho(ModelInferRequest sent, ModelInferResponse answer) {
    check(answer.getOutputs(0).getShapeList().equals(sent.getInputs(0).getShapeList()), "the shape");
    check(answer.getRawOutputContentsList().equals(sent.getRawInputContentsList()), "the values");
  }

  static void oneAtATime(ManagedChannel channel) {
    var stub = GRPCInferenceServiceGrpc.newBlockingStub(channel).withDeadlineAfter(200, TimeUnit.SECONDS);
    check(stub.serverLive(ServerLiveRequest.getDefaultInstance()).getLive(), "liveness");
    ModelConfig config = stub.modelConfig(ModelConfigRequest.newBuilder().setName("echo").build()).getConfig();
    check(config.getInput(0).getDataType() == DataType.TYPE_FP32, "the config");

    ModelInferRequest raw = request("echo", 3);
    ModelInferRequest.Builder typed = raw.toBuilder().clearRawInputContents();
    typed.getInputsBuilder(0).setContents(InferTensorContents.newBuilder().addAllFp32Contents(List.of(0f, 1f, 2f)));
    checkEcho(raw, stub.modelInfer(typed.build()));

    try {
      stub.modelInfer(request("n\u00f6ne", 1));
      check(false, "an unknown model answered");
    } catch (StatusRuntimeException error) {
      check(error.getStatus().getCode() == Status.Code.NOT_FOUND, error.toString());
      check(error.getStatus().getDescription().contains("n\u00f6ne"), error.toString());
    }
  }

  static void allAtOnce(ManagedChannel channel, String compression) throws Exception {
    var stub = GRPCInferenceServiceGrpc.newFutureStub(channel).withCompression(compression);
    List<ModelInferRequest> sent = requests();
    List<ListenableFuture<ModelInferResponse>> calls = sent.stream().map(stub::modelInfer).toList();
    for (int index = 0; index < sent.size(); index++) checkEcho(sent.get(index), calls.get(index).get());
  }

  static List<ModelStreamInferResponse> stream(ManagedChannel channel, List<ModelInferRequest> sent) throws Exception {
    var received = new ArrayList<ModelStreamInferResponse>();
    var ended = new CompletableFuture<List<ModelStreamInferResponse>>();
    var call = GRPCInferenceServiceGrpc.newStub(channel).modelStreamInfer(new StreamObserver<>() {
      public void onNext(ModelStreamInferResponse response) { received.add(response); }
      public void onError(Throwable error) { ended.completeExceptionally(error); }
      public void onCompleted() { ended.complete(received); }
    });
    sent.forEach(call::onNext);
    call.onCompleted();
    return ended.get();
  }

  static void streams(ManagedChannel channel) throws Exception {
    List<ModelInferRequest> sent = requests();
    List<ModelStreamInferResponse> answers = stream(channel, sent);
    check(answers.size() == sent.size(), "one answer for each request");
    for (int index = 0; index < sent.size(); index++) checkEcho(sent.get(index), answers.get(index).getInferResponse());

    var count = InferInputTensor.newBuilder().setName("count").setDatatype("INT32").addShape(1);
    count.getContentsBuilder().addIntContents(200);
    answers = stream(channel, List.of(ModelInferRequest.newBuilder().setModelName("count").addInputs(count).build()));
    List<Integer> numbers = answers.stream()
        .map(answer -> answer.getInferResponse().getRawOutputContents(0).asReadOnlyByteBuffer())
        .map(bytes -> bytes.order(ByteOrder.LITTLE_ENDIAN).getInt())
        .toList();
    check(numbers.equals(IntStream.range(0, 200).boxed().toList()), "a decoupled model's responses: " + numbers);

    check(stream(channel, List.of(request("none", 1))).get(0).getErrorMessage().contains("none"), "a stream's error");
  }

  public static void main(String[] arguments) throws Exception {
    ManagedChannel channel =
        ManagedChannelBuilder.forTarget(arguments[0]).usePlaintext().maxInboundMessageSize(Integer.MAX_VALUE).build();
    try {
      oneAtATime(channel);
      allAtOnce(channel, "identity");
      allAtOnce(channel, "gzip");
      streams(channel);
    } finally {
      channel.shutdownNow();
    }
    System.out.println("all answers were right");
  }
}
