"""What both frontends say of an inference request that they could not decode."""

from despina.base.control import ModelMetadata
from despina.base.errors import Code, Error, InvalidArgument, explained
from despina.base.gateway import Gateway
from despina.protocol.json_values import TOO_DEEP


async def decoding_fault(gateway: Gateway, model: str, version: str, exception: BaseException) -> Error:
    """The error to answer with. If the request's model is unknown too, that matters more."""
    # A value that the parser could just take may be too deep to quote.
    error = InvalidArgument(TOO_DEEP) if isinstance(exception, RecursionError) else explained(exception)
    if error.code is not Code.INVALID_ARG or not model:
        return error
    try:
        await gateway.call(ModelMetadata(model, version))
    except Error as unknown:
        return unknown
    return error if f"'{model}'" in error.message else Error(f"{error.message} (model '{model}')", error.code)
