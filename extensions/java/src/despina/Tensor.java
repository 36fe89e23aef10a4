package despina;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;

/** Row-major values in a direct buffer, which the server reads and writes in place. */
public final class Tensor {
  private final DataType type;
  private final ByteBuffer data;
  private final long[] shape;

  /** Shares the bytes from the buffer's position to its limit. */
  public Tensor(DataType type, ByteBuffer data, long... shape) {
    if (!data.isDirect()) throw new IllegalArgumentException("a tensor needs a buffer from ByteBuffer.allocateDirect");
    if (type.size() != 1 && data.order() != ByteOrder.LITTLE_ENDIAN) {
      throw new IllegalArgumentException("give the buffer order(ByteOrder.LITTLE_ENDIAN) before it is filled");
    }
    this.type = type;
    this.data = data.slice();
    this.shape = shape.clone();
  }

  public static Tensor of(float[] values, long... shape) {
    ByteBuffer data = allocate(4L * values.length);
    data.asFloatBuffer().put(values);
    return new Tensor(DataType.FP32, data, shape);
  }

  public static Tensor of(int[] values, long... shape) {
    ByteBuffer data = allocate(4L * values.length);
    data.asIntBuffer().put(values);
    return new Tensor(DataType.INT32, data, shape);
  }

  public static Tensor of(long[] values, long... shape) {
    ByteBuffer data = allocate(8L * values.length);
    data.asLongBuffer().put(values);
    return new Tensor(DataType.INT64, data, shape);
  }

  /** A BYTES tensor of UTF-8. */
  public static Tensor of(String[] values, long... shape) {
    List<byte[]> elements = Arrays.stream(values).map(value -> value.getBytes(StandardCharsets.UTF_8)).toList();
    ByteBuffer data = allocate(elements.stream().mapToLong(element -> 4L + element.length).sum());
    elements.forEach(element -> data.putInt(element.length).put(element));
    return new Tensor(DataType.BYTES, data.flip(), shape);
  }

  static ByteBuffer allocate(long size) {
    return ByteBuffer.allocateDirect(Math.toIntExact(size)).order(ByteOrder.LITTLE_ENDIAN);
  }

  public DataType type() {
    return type;
  }

  public long[] shape() {
    return shape.clone();
  }

  /** A new view of the same memory. */
  public ByteBuffer data() {
    return data.duplicate().order(ByteOrder.LITTLE_ENDIAN);
  }

  public float[] floats() {
    float[] values = new float[data.capacity() / 4];
    dataOf(DataType.FP32).asFloatBuffer().get(values);
    return values;
  }

  public int[] ints() {
    int[] values = new int[data.capacity() / 4];
    dataOf(DataType.INT32).asIntBuffer().get(values);
    return values;
  }

  public long[] longs() {
    long[] values = new long[data.capacity() / 8];
    dataOf(DataType.INT64).asLongBuffer().get(values);
    return values;
  }

  /** The elements of a BYTES tensor, read as UTF-8. */
  public List<String> strings() {
    var values = new ArrayList<String>();
    for (ByteBuffer rest = dataOf(DataType.BYTES); rest.hasRemaining(); ) {
      byte[] element = new byte[rest.getInt()];
      rest.get(element);
      values.add(new String(element, StandardCharsets.UTF_8));
    }
    return values;
  }

  private ByteBuffer dataOf(DataType wanted) {
    if (type != wanted) throw new IllegalStateException("the tensor holds " + type + ", not " + wanted);
    return data();
  }
}
