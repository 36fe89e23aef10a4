package despina;

import static despina.CApi.bool;
import static despina.CApi.whole;

/** What a server starts with. By default it loads every model once, and completes configs from the models' files. */
public final class ServerOptions implements AutoCloseable {
  /** In the C API's order. POLL looks for changes only at {@link Server#poll}. */
  public enum ModelControl { NONE, POLL, EXPLICIT }

  final long handle = CApi.result(CApi::ServerOptionsNew);

  public ServerOptions() {
    modelControl(ModelControl.NONE).strictModelConfig(false);
  }

  /** Adds a repository. */
  public ServerOptions modelRepository(String path) {
    return checked(CApi.ServerOptionsSetModelRepositoryPath(handle, whole(path)));
  }

  public ServerOptions modelControl(ModelControl mode) {
    return checked(CApi.ServerOptionsSetModelControlMode(handle, mode.ordinal()));
  }

  /** Adds a model to load at start, in EXPLICIT mode. */
  public ServerOptions startupModel(String model) {
    return checked(CApi.ServerOptionsSetStartupModel(handle, whole(model)));
  }

  public ServerOptions strictModelConfig(boolean strict) {
    return checked(CApi.ServerOptionsSetStrictModelConfig(handle, bool(strict)));
  }

  /** Whether a model that fails to load fails the start. */
  public ServerOptions exitOnError(boolean enabled) {
    return checked(CApi.ServerOptionsSetExitOnError(handle, bool(enabled)));
  }

  /** How long {@link Server#close} waits for accepted requests. */
  public ServerOptions exitTimeoutSeconds(int seconds) {
    if (seconds < 0) throw new IllegalArgumentException("the exit timeout is negative");
    return checked(CApi.ServerOptionsSetExitTimeout(handle, seconds));
  }

  public ServerOptions backendConfig(String backend, String key, String value) {
    return checked(CApi.ServerOptionsSetBackendConfig(handle, whole(backend), whole(key), whole(value)));
  }

  public ServerOptions logFile(String path) {
    return checked(CApi.ServerOptionsSetLogFile(handle, whole(path)));
  }

  public ServerOptions logInfo(boolean enabled) {
    return checked(CApi.ServerOptionsSetLogInfo(handle, bool(enabled)));
  }

  private ServerOptions checked(long error) {
    CApi.check(error);
    return this;
  }

  @Override
  public void close() {
    CApi.check(CApi.ServerOptionsDelete(handle));
  }
}
