package despina;

import java.util.Map;
import java.util.NoSuchElementException;

/** One answer. Its tensors are the garbage collector's, so there is nothing to close, and it outlives the server. */
public record Response(
    String model, long version, String id, Map<String, Tensor> outputs, Map<String, Object> parameters) {

  public Tensor output(String name) {
    Tensor tensor = outputs.get(name);
    if (tensor == null) throw new NoSuchElementException("no output '" + name + "' among " + outputs.keySet());
    return tensor;
  }
}
