package despina;

/** The type of a tensor's elements, in the C API's order. */
public enum DataType {
  BOOL(1), UINT8(1), UINT16(2), UINT32(4), UINT64(8), INT8(1), INT16(2), INT32(4), INT64(8), FP16(2), FP32(4), FP64(8),
  BYTES(0), BF16(2);

  private final int size;

  DataType(int size) {
    this.size = size;
  }

  /** An element's bytes, or 0 for BYTES, whose elements each start with their length in four bytes. */
  public int size() {
    return size;
  }

  int number() {
    return ordinal() + 1;
  }

  static DataType of(int number) {
    return values()[number - 1];
  }
}
