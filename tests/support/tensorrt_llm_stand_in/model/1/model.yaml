model: stand-in
backend: pytorch
tensor_parallel_size: 1
pipeline_parallel_size: 1
triton_config:
  max_batch_size: 0
  decoupled: true
  cancellation_check_period_ms: 10
