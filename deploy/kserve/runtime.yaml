apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: despina
spec:
  annotations:
    prometheus.kserve.io/path: /metrics
    prometheus.kserve.io/port: "8002"
  # An InferenceService chooses this runtime by name. The image must hold the backend for its format.
  supportedModelFormats:
    - {name: triton, version: "2"}
    - {name: onnx, version: "1"}
    - {name: tensorrt, version: "10"}
    - {name: tensorrt, version: "11"}
    - {name: tensorflow, version: "1"}
    - {name: tensorflow, version: "2"}
    - {name: pytorch, version: "1"}
    - {name: pytorch, version: "2"}
    - {name: openvino}
    - {name: sklearn, version: "1"}
    - {name: mlflow}
    - {name: xgboost}
    - {name: lightgbm}
    - {name: huggingface}
    - {name: vllm}
    - {name: python}
  protocolVersions: [v2, grpc-v2]
  containers:
    - name: kserve-container
      image: registry.example.com/despina:0.2.0
      args:
        - despina
        - serve
        - /mnt/models
        # KServe has downloaded these files for this pod alone.
        - --load-in-place=*
        - --http-port=8080
        - --grpc-port=9000
        - --exit-delay-secs=5
        - --exit-timeout-secs=20
      resources:
        requests: {cpu: "1", memory: 1Gi}
        limits: {memory: 2Gi}
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
  volumes:
    - {name: tmp, emptyDir: {}}
