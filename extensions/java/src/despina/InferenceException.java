package despina;

/** A failure that the server reports. */
public final class InferenceException extends RuntimeException {
  private static final long serialVersionUID = 1;

  /** Triton's eight error codes, in the C API's order. */
  public enum Code { UNKNOWN, INTERNAL, NOT_FOUND, INVALID_ARG, UNAVAILABLE, UNSUPPORTED, ALREADY_EXISTS, CANCELLED }

  private final Code code;

  InferenceException(Code code, String message) {
    super(message);
    this.code = code;
  }

  public Code code() {
    return code;
  }
}
