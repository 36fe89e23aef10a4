#!/bin/sh
# Builds the image's environment in the folder $1, from the Dockerfile's build arguments.
set -euf
prefix=$1
cd "$(dirname "$0")/.."

fail() {
  echo "$1" >&2
  exit 2
}

case $DEVICE in
  cpu | cuda) ;;
  *) fail "DEVICE is '$DEVICE' but takes cpu or cuda" ;;
esac

set -- "./core${EXTRAS:+[$EXTRAS]}"
for backend in $(echo "$BACKENDS" | tr , ' '); do
  [ -f "backends/$backend/pyproject.toml" ] || fail "BACKENDS has '$backend' but takes any of: $(ls backends | xargs)"
  case $backend:$DEVICE in
    huggingface:cpu | onnxruntime:cpu | tensorflow:cpu) extra='[cpu]' ;;
    huggingface:cuda | onnxruntime:cuda | tensorflow:cuda) extra='[gpu]' ;;
    fil:cuda) extra='[cu13]' ;;
    tensorrt:cpu | vllm:cpu) fail "the $backend backend needs DEVICE=cuda" ;;
    tensorrt:* | vllm:*) extra='[runtime]' ;;
    *) extra= ;;
  esac
  set -- "$@" "./backends/$backend$extra"
done
for extension in $(echo "$EXTENSIONS" | tr , ' '); do
  [ -f "extensions/$extension/pyproject.toml" ] || fail "EXTENSIONS has '$extension' but takes any of: $(ls extensions | xargs)"
  set -- "$@" "./extensions/$extension"
done
# FP16 on TensorRT 11 needs ONNX Runtime's converter, and two builds of ONNX Runtime would overwrite each other.
case "$BACKENDS|$REQUIREMENTS" in
  *onnxruntime* | *huggingface*\|*) ;;
  *tensorrt*\|*) set -- "$@" onnxruntime ;;
esac
# The tools need it, and it is on no index.
case $EXTENSIONS in
  *predict*) ;;
  *tools*) set -- "$@" ./extensions/predict ;;
esac
# These two bring pins of their own, which the tested versions would contradict.
case $BACKENDS in
  *vllm* | *tensorflow*) ;;
  *) set -- --constraint constraints.txt "$@" ;;
esac

"${PYTHON:-python3}" -m venv "$prefix"
# shellcheck disable=SC2086 # REQUIREMENTS is a list of words.
"$prefix/bin/python" -m pip install --no-cache-dir --disable-pip-version-check "$@" $REQUIREMENTS
install -m 755 deploy/bin/entrypoint deploy/bin/serve deploy/bin/tritonserver "$prefix/bin"
"$prefix/bin/despina" backends
