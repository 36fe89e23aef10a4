"""Calls of `triton_python_backend_utils`, one to a line, for the `probe` model to evaluate. `; ` separates steps."""

# Whatever has names of its own.
OBJECTS = """
pb
pb.Tensor
pb.InferenceRequest
pb.InferenceResponse
pb.TritonError
pb.TritonModelException
pb.Logger
pb.MetricFamily
gauge()
pb.PreferredMemory
pb.ModelConfig
request.trace()
request.get_response_sender()
call('counting', [0, 0]).exec(decoupled=True)
"""

TENSORS = """
t = pb.Tensor('a', np.ones((2, 3), 'f4')); t.name(), t.shape(), t.is_cpu(), t.as_numpy()
a = np.ones(2); t = pb.Tensor('a', a); t.as_numpy() is a, t.__dlpack_device__()
pb.Tensor('a', np.array(1.0)).shape(), pb.Tensor('a', np.array([b'ab'])).as_numpy()
pb.Tensor('a', np.ones((0, 2))).shape()
a = np.ones(4); t = pb.Tensor('a', a[::2]); a[0] = 9; t.as_numpy()
pb.Tensor(b'a', np.ones(1)).name(), pb.Tensor('é', np.ones(1)).name()
pb.Tensor(bytearray(b'a'), np.ones(1)).name()
pb.Tensor('a', np.arange(6).reshape(2, 3).T).as_numpy()
pb.Tensor('a', np.array([1, 'é', None], object)).as_numpy()
pb.Tensor('a', np.ones(1, np.longlong)).shape(), pb.Tensor('a', np.ones(1, np.ulonglong)).shape()
pb.Tensor('a', np.ones(1, np.longdouble)).shape()
pb.Tensor('a', np.ones(1, 'M8[s]')).shape()
pb.Tensor('a', np.ones(1, 'i4,i4')).shape()
pb.Tensor('a', np.ones(1, complex))
pb.Tensor('a', np.broadcast_to(1.0, (2,))).as_numpy().tolist()
pb.Tensor('', np.ones(1))
pb.Tensor(None, np.ones(1))
pb.Tensor(1, np.ones(1))
pb.Tensor('a', [1])
pb.Tensor('a', np.float32(1))
pb.Tensor('a', None)
pb.Tensor('a')
pb.Tensor('a', np.ones(1)).name(1)
a = np.arange(6.0).reshape(2, 3); np.from_dlpack(pb.Tensor('a', a)).tolist()
type(pb.Tensor('a', np.ones(1)).to_dlpack()).__name__
type(pb.Tensor('a', np.ones(1)).__dlpack__(stream=None)).__name__
type(pb.Tensor('a', np.ones(1)).__dlpack__(stream=1)).__name__
pb.Tensor('a', np.array([b'a'], object)).to_dlpack()
pb.Tensor('a', np.array([b'a'])).to_dlpack()
t = pb.Tensor.from_dlpack('b', pb.Tensor('a', np.int8([[1, 2]])).to_dlpack()); t.name(), t.shape(), t.as_numpy()
pb.Tensor.from_dlpack('b', pb.Tensor('a', np.array([True]))).as_numpy()
pb.Tensor.from_dlpack('', np.ones(1).__dlpack__())
pb.Tensor.from_dlpack('a', 5)
pb.Tensor.from_dlpack('a', None)
pb.Tensor.from_dlpack(1, np.ones(1))
"""

REQUESTS = """
request.correlation_id(), request.flags(), request.timeout(), request.is_cancelled(), request.request_id()
request.parameters(), isinstance(request, pb.InferenceRequest)
sorted(request.requested_output_names()), type(request.requested_output_names())
request.trace().get_context(), request.get_response_sender() is request.get_response_sender()
sorted((tensor.name(), tensor.shape(), tensor.is_cpu()) for tensor in request.inputs())
values(request)[0] = 7; values(request), values(request, 'CODE').dtype.name, type(values(request, 'CODE')[0])
request.inputs().clear(); len(request.inputs())
r = call('m'); r.request_id(), r.correlation_id(), r.flags(), r.timeout(), r.parameters(), r.trace().get_context()
r = call('m', request_id='i', correlation_id='c', timeout=5); r.request_id(), r.correlation_id(), r.timeout()
r = pb.InferenceRequest('i', 2, [], ['b', 'a', 'b'], 'm', 1, 1, 5); r.timeout(), sorted(r.requested_output_names())
r = call('m', flags=1, parameters={'é': True}); r.set_flags(3); r.flags(), json.loads(r.parameters())
json.loads(call('m', parameters={'a': 1, 'b': 'é', 'c': False}).parameters())
call('m', parameters={}).parameters(), call('m', parameters=None).parameters()
call('m', parameters={'a': b'x'})
call('m', parameters={1: 1})
call('m', parameters={'a': None})
call('m', correlation_id=2**64 - 1).correlation_id()
call('m', correlation_id=True).correlation_id()
call('m', correlation_id='').correlation_id()
call('m', correlation_id=1.5)
call('m', correlation_id=b'a')
call('m', correlation_id=None)
call('m', request_id=b'i').request_id()
call('m', request_id=1)
call('m', request_id=None)
call('m', flags=-1)
call('m', flags=2**32)
call('m', flags=8).flags()
call('m', flags='1')
call('m', timeout=-1)
call('m', timeout=2**64)
call('m', timeout=1.5)
call('m', model_version='1')
call('m', model_version=2**63)
call('m', model_version=None)
call('m', trace='a')
call('m', preferred_memory=1)
call('m', colour=1)
call(None)
call(1)
call('m', outputs=[''])
call('m', outputs=[1])
call('m', outputs=[b'Y']).requested_output_names()
call('m').set_flags(-1)
call('m').set_flags('a')
request.set_release_flags(pb.TRITONSERVER_REQUEST_RELEASE_ALL)
call('m').set_release_flags('a')
pb.InferenceRequest()
pb.InferenceRequest(inputs=[], requested_output_names=[])
pb.InferenceRequest(inputs=[None], requested_output_names=[], model_name='m')
pb.InferenceRequest(inputs=[1], requested_output_names=[], model_name='m')
pb.InferenceRequest(inputs=(), requested_output_names=(), model_name='m').inputs()
pb.InferenceRequest(inputs=[], requested_output_names='Y', model_name='m')
pb.InferenceRequest(inputs=request.inputs()[0], requested_output_names=[], model_name='m')
type(pb.PreferredMemory(pb.TRITONSERVER_MEMORY_GPU)).__name__
type(pb.PreferredMemory(preferred_memory_type=pb.TRITONSERVER_MEMORY_CPU, preferred_device_id=1)).__name__
pb.PreferredMemory()
pb.PreferredMemory('cpu')
pb.PreferredMemory(pb.TRITONSERVER_MEMORY_CPU, 'a')
"""

CALLS = """
self.early_call
show(call('double').exec()), sorted(show(call('double', outputs=[], model_version=1).exec()).items())
show(call('double', preferred_memory=pb.PreferredMemory(pb.TRITONSERVER_MEMORY_CPU, 0)).exec())
show(call('double', trace=request.trace()).exec()), call('double').exec().output_tensors()[0].is_cpu()
show(call('telling', request_id='i', timeout=9000000, parameters={'a': 1, 'b': 'é', 'c': True}).exec())
[show(call('sequence', correlation_id=7, flags=flags).exec()) for flags in (1, 0, 2)]
r = call('double'); show(r.exec()) == show(r.exec(False)) == show(r.exec(decoupled=0))
r = call('double').exec(); r.has_error(), r.error(), r.output_tensors()[0].as_numpy().flags.writeable
show(call('double', []).exec())
show(call('refusing', [1]).exec())
r = call('refusing', [1]).exec(); r.has_error(), r.output_tensors()
call('double').exec('yes')
[show(response) for response in call('counting', [2, 0]).exec(decoupled=True)]
[show(response) for response in call('counting', [2, 1]).exec(decoupled=True)]
[show(response) for response in call('counting', [0, 0]).exec(decoupled=True)]
[show(response) for response in call('double').exec(decoupled=True)]
[response.has_error() for response in call('missing').exec(decoupled=True)]
stream = call('double').exec(decoupled=True); next(stream); next(stream)
import concurrent.futures as f; show(f.ThreadPoolExecutor().submit(call('double').exec).result())
show(wait(lambda: call('double').async_exec()))
wait(lambda: call('missing').async_exec()).has_error()
[show(response) for response in wait(lambda: call('counting', [2, 0]).async_exec(decoupled=True))]
"""

RESPONSES = """
r = answer(a=np.ones(1)); r.has_error(), r.error(), pb.get_output_tensor_by_name(r, 'a').name()
r = pb.InferenceResponse(); r.output_tensors(), r.has_error()
r = pb.InferenceResponse(output_tensors=(pb.Tensor('a', np.ones(1)),), error=None); len(r.output_tensors())
r = pb.InferenceResponse([pb.Tensor('a', np.ones(1))], pb.TritonError('no')); len(r.output_tensors()), show(r)
len(pb.InferenceResponse([pb.Tensor('a', np.ones(1))] * 2).output_tensors())
pb.InferenceResponse(None)
pb.InferenceResponse([None])
pb.InferenceResponse([np.ones(1)])
pb.InferenceResponse(pb.Tensor('a', np.ones(1)))
pb.InferenceResponse(error='x')
pb.InferenceResponse(error=pb.TritonModelException('x'))
e = pb.TritonError(b'x'); e.message(), e.code() == pb.TritonError.INTERNAL, isinstance(e, BaseException)
e = pb.TritonError(message='é', code=pb.TritonError.NOT_FOUND); e.message(), int(e.code()), e.code().name
[(name, int(getattr(pb.TritonError, name))) for name in dir(pb.TritonError) if name.isupper()]
pb.TritonError.NOT_FOUND.name, pb.TritonError.NOT_FOUND.value
pb.TritonError('').message()
pb.TritonError('a', 99)
pb.TritonError('a', 'NOT_FOUND')
pb.TritonError(ValueError())
pb.TritonError(None)
pb.TritonError()
e = pb.TritonModelException('é'); str(e), e.args, isinstance(e, Exception), isinstance(e, RuntimeError)
str(pb.TritonModelException()), pb.TritonModelException(1, 2).args
request.get_response_sender().is_cancelled()
request.get_response_sender().send()
request.get_response_sender().send(None, 0)
request.get_response_sender().send(flags=1)
request.get_response_sender().send(flags=4)
request.get_response_sender().send(flags=-1)
request.get_response_sender().send(flags='1')
request.get_response_sender().send('a')
request.get_response_sender().send([answer()])
"""

SERVICES = """
sorted(item for item in self.args.items() if item[0] != 'model_config')
[json.loads(self.args['model_config'])[key] for key in ('input', 'output', 'max_batch_size', 'parameters')]
pb.get_model_dir()
pb.get_model_dir(1)
import late; relative.NAME, sibling.NAME, in_model_folder.NAME, late.NAME
sorted((name, int(getattr(pb, name))) for name in dir(pb) if name.startswith('TRITONSERVER_'))
[int(getattr(pb.Logger, name)) for name in ('INFO', 'WARNING', 'ERROR', 'VERBOSE')]
[getattr(pb.Logger, name)('é') for name in ('log', 'log_info', 'log_warn', 'log_error', 'log_verbose')]
pb.Logger.log(message='a', level=pb.Logger.WARNING), pb.Logger.log_info(message=b'a'), pb.Logger.log_info('%s')
pb.Logger.log('a', 9)
pb.Logger.log('a', 'INFO')
pb.Logger.log_info()
pb.is_model_ready('double'), pb.is_model_ready('double', '1'), pb.is_model_ready(model_name='double', model_version='')
pb.is_model_ready('double', '2'), pb.is_model_ready('missing'), pb.is_model_ready(b'double', b'1')
pb.is_model_ready('')
pb.is_model_ready('double', '0')
pb.is_model_ready('double', None)
pb.is_model_ready(None)
pb.load_model('')
pb.load_model(None)
pb.load_model('spare', config={})
pb.load_model('spare', config=None)
pb.load_model('spare', config='{}', files={'file:1/model.py': 5})
pb.load_model('spare', files=[1])
pb.unload_model('missing')
pb.unload_model('')
pb.unload_model(None)
pb.unload_model('missing', 'yes')
[int(getattr(pb.MetricFamily, name)) for name in ('COUNTER', 'GAUGE', 'HISTOGRAM')]
m = gauge(); m.set(2); m.increment(-0.5); m.value()
m = gauge(labels=None); m.set(np.float32(2)); m.increment(True); m.value()
m = metric('COUNTER'); m.increment(2); m.increment(0); m.value()
f = family('GAUGE'); a, b, c = (f.Metric(labels={'k': v}) for v in 'aab'); a.set(3); b.value(), c.value()
f = pb.MetricFamily(name=fresh(), description='', kind=pb.MetricFamily.GAUGE); f.Metric().value()
m = metric('HISTOGRAM', buckets=[1, 2.5]); m.observe(2)
metric('HISTOGRAM', buckets=[]).observe(1)
metric('HISTOGRAM', buckets=[1]).value()
metric('HISTOGRAM', buckets=[1]).set(1)
metric('HISTOGRAM', buckets=[1]).increment(1)
metric('HISTOGRAM')
metric('HISTOGRAM', buckets=[2, 1])
metric('HISTOGRAM', buckets=1)
metric('COUNTER', buckets=[1])
pb.MetricFamily('not a name', '', pb.MetricFamily.GAUGE)
n, F = fresh(), pb.MetricFamily; FAMILIES.append(F(n, '', F.GAUGE)); F(n, '', F.COUNTER)
f = family('GAUGE'); m = f.Metric(labels={}); m.set(3); del m; f.Metric(labels={}).value()
f = family('COUNTER'); [f.Metric(labels={'k': 'v'}).increment(1) for _ in 'ab']; f.Metric(labels={'k': 'v'}).value()
metric('COUNTER').increment(-1)
metric('COUNTER').set(1)
metric('COUNTER').observe(1)
metric('COUNTER').increment('a')
metric('COUNTER').increment()
gauge().observe(1)
gauge().set('1')
gauge().set(None)
gauge(labels=['a'])
gauge(labels={'not a name': 'a'})
pb.MetricFamily(fresh(), '', 'gauge')
pb.MetricFamily(fresh(), None, pb.MetricFamily.GAUGE)
pb.MetricFamily(fresh())
"""

HELPERS = """
pb.get_input_tensor_by_name(request, 'no'), pb.get_output_tensor_by_name(answer(), 'no')
pb.get_input_tensor_by_name(inference_request=request, name='X').name(), pb.get_input_tensor_by_name(request, None)
pb.get_output_tensor_by_name(inference_response=answer(a=np.ones(1)), name='a').name()
pb.get_input_tensor_by_name(None, 'X')
pb.get_input_tensor_by_name([request], 'X')
pb.get_output_tensor_by_name(request, 'X')
sorted(pb.get_input_config_by_name(json.loads(self.args['model_config']), 'X').items())
pb.get_output_config_by_name(model_config=json.loads(self.args['model_config']), name='X')
pb.get_input_config_by_name({}, 'X'), pb.get_output_config_by_name({}, 'X')
pb.get_input_config_by_name(self.args['model_config'], 'X')
pb.get_output_config_by_name({'output': [{}]}, 'X')
pb.get_output_config_by_name(None, 'X')
[pb.using_decoupled_model_transaction_policy(c) for c in ({}, configured('as_dict'))]
pb.using_decoupled_model_transaction_policy(None)
pb.TRITON_STRING_TO_NUMPY == {name: pb.triton_string_to_numpy(name) for name in pb.TRITON_STRING_TO_NUMPY}
[(name, np.dtype(kind).name) for name, kind in pb.TRITON_STRING_TO_NUMPY.items()]
pb.triton_string_to_numpy(triton_type_string='TYPE_BOOL')
pb.triton_string_to_numpy('TYPE_BF16')
pb.triton_string_to_numpy('FP32')
pb.triton_string_to_numpy([])
[kind and np.dtype(kind).name for kind in map(pb.triton_to_numpy_type, range(-1, 16))]
pb.triton_to_numpy_type('TYPE_FP32'), pb.triton_to_numpy_type(data_type=None)
pb.triton_to_numpy_type([])
[pb.numpy_to_triton_type(t) for t in (np.int8, np.dtype('f4'), np.object_, np.bytes_, np.bool_, np.str_)]
[pb.numpy_to_triton_type(t) for t in (bool, int, float, object, bytes, None, 'float32')]
[pb.numpy_to_triton_type(np.dtype(t)) for t in ('?', 'O', 'S', 'S3', 'U3', 'c8', '>f4', 'q')]
[pb.serialize_byte_tensor(np.array(*a)) for a in [([b'a', 'é', 3], 'O'), ([b'b'],), ([], 'O'), (1,)]]
pb.serialize_byte_tensor(np.array([[b'a', b'b'], [b'c', b'd']], object).T)
pb.serialize_byte_tensor(np.array(b'a', object))
pb.serialize_byte_tensor([b'a'])
pb.deserialize_bytes_tensor(pb.serialize_byte_tensor(np.array([[b'a\\0', b'']], object)))
pb.deserialize_bytes_tensor(encoded_tensor=b'').tolist()
pb.deserialize_bytes_tensor(np.frombuffer(b'\\1\\0\\0\\0a', 'u1'))
pb.deserialize_bytes_tensor('abcd')
pb.deserialize_bytes_tensor(None)
pb.deserialize_bytes_tensor(4)
"""

CONFIGS = """
pb.ModelConfig('{"name": "m"}').as_dict(), pb.ModelConfig(model_config='{}').as_dict()
c = pb.ModelConfig('{}'); c.as_dict() is c.as_dict()
pb.ModelConfig('{')
pb.ModelConfig({})
configured('add_input', dict(name='a', data_type='TYPE_FP32', dims=[1]))
configured('add_input', dict(name='o', data_type='TYPE_FP32', dims=[1], optional=False))
configured('add_input', dict(name='o', data_type='TYPE_FP32', dims=[1]))
configured('add_input', dict(name='new', data_type='TYPE_FP32', dims=[1, 2]))
configured('add_input', dict(name='new', data_type='nonsense', dims=[]))
configured('add_output', dict(name='blank', data_type='TYPE_INT8', dims=[2]))
configured('add_output', dict(name='new', data_type='TYPE_INT8', dims=[2]))
configured('add_output', dict(name='n', data_type='TYPE_BOOL', dims=[1], optional=True))
configured('add_input', dict(name='b'))
configured('add_input', dict(name='b', data_type='TYPE_FP32'))
configured('add_output', dict(data_type='TYPE_FP32', dims=[1]))
configured('add_input', dict(name='b', data_type='TYPE_FP32', dims=[1], colour=1))
configured('add_input', dict(name='a', data_type='TYPE_FP16', dims=[1]))
configured('add_input', dict(name='a', data_type='TYPE_FP32', dims=[-1]))
configured('add_output', dict(name='a', data_type='TYPE_FP32', dims=[2]))
configured('add_output', dict(name='a', data_type='TYPE_FP16', dims=[1]))
configured('add_input', None)
configured('add_input', 'a')
configured('add_output', [dict(name='a')])
configured('set_max_batch_size', 8), configured('set_max_batch_size', 4)
configured('set_max_batch_size', 2)
configured('set_max_batch_size', '8')
configured('set_max_batch_size', None)
configured('set_dynamic_batching')
configured('set_dynamic_batching', scheduler='dynamic_batching')
configured('set_dynamic_batching', scheduler='ensemble_scheduling')
configured('set_dynamic_batching', scheduler='parameters')
configured('set_dynamic_batching', {})
configured('set_model_transaction_policy', {'decoupled': True}), configured('set_model_transaction_policy', {})
c = pb.ModelConfig('{}'); c.set_model_transaction_policy(transaction_policy_dict={'decoupled': False}); c.as_dict()
configured('set_model_transaction_policy', {'decoupled': False})
configured('set_model_transaction_policy', {'colour': False})
configured('set_model_transaction_policy', True)
"""

SAME = [
    line
    for group in (TENSORS, REQUESTS, CALLS, RESPONSES, SERVICES, HELPERS, CONFIGS)
    for line in group.strip().splitlines()
]
