"""Where the servers differ: by row of the manual, each call with the start of Triton's outcome and of Despina's."""

DIFFERENT = {
    "An argument that has one meaning, but not the exact type": [
        ("t = pb.Tensor(name='a', array=np.ones(1)); t.shape()", "TypeError", "[1]"),
        ("pb.Tensor('a', np.ones(1, '>f4')).shape()", "TritonModelException: NumPy dtype is not", "[1]"),
        ("pb.Tensor('a', np.array(['é'])).shape()", "TritonModelException: NumPy dtype is not", "[1]"),
        ("pb.Tensor('a', np.ma.array([1, 2])).shape()", "AttributeError", "[2]"),
        (
            "pb.Tensor.from_dlpack('a', np.ones((2, 3)).T.__dlpack__()).shape()",
            "TritonModelException: DLPack tensor is not",
            "[3, 2]",
        ),
        (
            "pb.Tensor.from_dlpack('a', pb.Tensor('a', np.array([b'a'], object)))",
            "TritonModelException: DLPack does not have",
            "Tensor('a', array([b'a'], dtype=object))",
        ),
        (
            "call('m', parameters={'a': 1.5}).parameters()",
            "TritonModelException: Expect parameters values to",
            "'{\"a\":1.5}'",
        ),
        (
            "call('m', parameters={'a': [1]}).parameters()",
            "TritonModelException: Expect parameters values to",
            "'{\"a\":[1]}'",
        ),
        (
            "call('m', parameters={'a': np.int64(1)}).parameters()",
            "TritonModelException: Expect parameters values to",
            "'{\"a\":1}'",
        ),
        (
            "call('m', correlation_id=np.uint64(5)).correlation_id()",
            "TritonModelException: Correlation ID must be",
            "5",
        ),
        ("call('m', trace=None).flags()", "TypeError", "0"),
        ("call('m', preferred_memory=None).flags()", "TypeError", "0"),
        (
            "pb.InferenceRequest(inputs=[], requested_output_names={'a'}, model_name='m').requested_output_names()",
            "TypeError",
            "{'a'}",
        ),
        ("pb.InferenceResponse(iter([])).output_tensors()", "TypeError", "[]"),
        ("int(pb.TritonError('a', 2).code())", "TypeError", "2"),
        ("pb.Logger.log('a', 1)", "TypeError", "None"),
        ("pb.Logger.log_verbose(5)", "TypeError", "None"),
        ("pb.Logger().log_info('a')", "TypeError", "None"),
        ("pb.is_model_ready('double', 1)", "TypeError", "True"),
        (
            "metric('HISTOGRAM', buckets=(1, 2)).observe(value=-1)",
            "TritonModelException: Failed to create metric.",
            "None",
        ),
        ("gauge(labels={'a': 1}).value()", "TritonModelException: Error when creating Metric:", "0.0"),
        ("pb.MetricFamily(fresh(), '', 1).Metric(labels={}).value()", "TypeError", "0.0"),
        (
            "pb.using_decoupled_model_transaction_policy({'model_transaction_policy': {}})",
            "KeyError: 'decoupled'",
            "False",
        ),
        ("pb.serialize_byte_tensor(np.array(['é']))", "None", "b'\\x02\\x00\\x00\\x00\\xc3\\xa9'"),
        (
            "pb.serialize_byte_tensor(input_tensor=np.array([None, 1.5, bytearray(b'a')], object))",
            "b\"\\x04\\x00\\x00\\x00None\\x03\\x00\\x00\\x001.5\\x0f\\x00\\x00\\x00bytearray(b'a')\"",
            "b'\\x04\\x00\\x00\\x00None\\x03\\x00\\x00\\x001.5\\x01\\x00\\x00\\x00a'",
        ),
        (
            "configured('add_input', dict(name='a', data_type='TYPE_FP32', dims=(1,)))",
            "ValueError: model 'm', tensor 'a':",
            "{'name': 'm'",
        ),
    ],
    "`add_input`, `add_output`": [
        (
            "configured('add_input', dict(name='a', data_type='TYPE_FP32', dims=[1], optional=True))",
            "ValueError: model 'm', tensor 'a':",
            "{'name': 'm'",
        ),
        (
            "configured('add_output', dict(name='n', data_type='TYPE_BOOL', dims=[1], label_filename='l'))",
            "ValueError: output 'n' in auto-complete-config",
            "{'name': 'm'",
        ),
    ],
    "Methods that 2.51 lacks": [
        ("pb.InferenceResponse(parameters={'a': 1}).parameters()", "TypeError", "'{\"a\":1}'"),
        (
            "stream = call('counting', [1, 0]).exec(decoupled=True); list(stream); stream.cancel()",
            "AttributeError",
            "None",
        ),
        ("pb.Tensor('a', np.ones(1, np.float32)).triton_dtype()", "TypeError", "11"),
        ("pb.TritonModelException('a').message()", "AttributeError", "'a'"),
    ],
    "An argument that can never work": [
        (
            "call('m', parameters={'a': 2**70}).parameters()",
            "'{\"a\": 1180591620717411303424}'",
            "TritonModelException: parameter 'a' does not",
        ),
        ("call('m').get_response_sender()", "<InferenceResponseSender>", "TritonModelException: only a request that"),
        ("configured('add_input', dict(name='new', data_type='TYPE_FP32', dims=1))", "{'name': 'm'", "TypeError"),
        (
            "show(pb.InferenceRequest('', 0, call('m').inputs() * 2, [], 'double').exec())",
            '(1, "Model double - Error',
            "TritonModelException: the request for model",
        ),
    ],
    "An error from inside Triton's own code": [
        ("pb.Tensor('a', np.ma.array([1, 2], mask=[0, 1]))", "AttributeError", "TypeError"),
        ("call('m', correlation_id=2**64)", "RuntimeError: Unable to cast Python", "TypeError"),
        ("call('m', correlation_id=-1)", "RuntimeError: Unable to cast Python", "TypeError"),
        (
            "call('m', parameters='{\"a\": 1}').parameters()",
            "TritonModelException: Expect N8pybind114dictE, got <class",
            "TritonModelException: Expect parameters to be",
        ),
        (
            "call('m', parameters=[('a', 1)]).parameters()",
            "TritonModelException: Expect N8pybind114dictE, got <class",
            "TritonModelException: Expect parameters to be",
        ),
        ("metric('HISTOGRAM', buckets=['a'])", "RuntimeError: Unable to cast Python", "TypeError"),
        (
            "pb.deserialize_bytes_tensor(b'\\1\\0')",
            "error: unpack_from requires a buffer",
            "TritonModelException: the serialized tensor ends",
        ),
        (
            "pb.deserialize_bytes_tensor(b'\\2\\0\\0\\0a')",
            "error: unpack_from requires a buffer",
            "TritonModelException: the serialized tensor ends",
        ),
    ],
    "The JSON of `parameters()` on a request that the model built": [
        ("call('m', parameters={'é': 'é'}).parameters()", '\'{"\\\\u00e9": "\\\\u00e9"}\'', '\'{"é":"é"}\''),
    ],
    "The error of a failed call": [
        ("show(call('refusing', [3]).exec())", "(1, 'refused')", "(3, 'refused')"),
        ("show(call('missing').exec())", '(1, "Model missing - Error', '(2, "Request for unknown model:'),
        ("show(call('').exec())", '(1, "Model  - Error', '(2, "Request for unknown model:'),
        (
            "show(call('double', model_version=2).exec())",
            '(1, "Model double - Error',
            '(2, "Request for unknown model:',
        ),
        (
            "show(call('double', model_version=0).exec())",
            '(1, "Model double - Error',
            '(2, "Request for unknown model:',
        ),
        ("show(call('double', model_version=-2).exec())", '(1, "Model double - Error', '(3, "failed to get model'),
        (
            "show(call('double', outputs=['Q']).exec())",
            '(1, "Model double - Error',
            "(3, \"unexpected inference output 'Q'",
        ),
        (
            "show(call('double', [[1]]).exec())",
            '(1, "Model double - Error',
            '(3, "[request id: <id_unknown>] unexpected',
        ),
        ("show(call('sequence').exec())", '(1, "Model sequence - Error', '(3, "inference request to model'),
        ("show(call('counting', [1, 0]).exec())", '(1, "Model counting - Error', "(5, \"this call doesn't support"),
        (
            "show(pb.InferenceRequest(inputs=[], requested_output_names=[], model_name='double').exec())",
            '(1, "Model double - Error',
            '(3, "[request id: <id_unknown>] expected',
        ),
    ],
    "A stream of responses": [
        (
            "stream = call('counting', [2, 0]).exec(decoupled=True); len(list(stream)), len(list(stream))",
            "(3, 3)",
            "TritonModelException: the responses of a",
        ),
    ],
}
# These end Triton 2.51 or its worker, or never return, so only Despina is asked.
FATAL = {
    "pb.Tensor.from_dlpack('b', np.float16([1, 2])).as_numpy()": "array([1.0, 2.0], float16, (2,))",
    "a = np.ones(2); t = pb.Tensor.from_dlpack('b', a.__dlpack__()); a[0] = 5; t.as_numpy().tolist()": "[5.0, 1.0]",
    "pb.Tensor.from_dlpack('b', np.array(1.5).__dlpack__()).shape()": "[]",
    "pb.Tensor.from_dlpack('b', np.ones((0, 2)).__dlpack__()).shape()": "[0, 2]",
    "pb.Tensor.from_dlpack('a', np.ones(1, complex).__dlpack__())": "TritonModelException: DLPack type code 5",
    "c = np.ones(1).__dlpack__(); t = pb.Tensor.from_dlpack('a', c); pb.Tensor.from_dlpack('a', c)": (
        "TritonModelException: Provided tensor is not"
    ),
    "call('m').is_cancelled()": "False",
    "call('m').set_release_flags(4)": "TritonModelException: 4 is not a",
    "[show(response) for response in call('counting', [1, 2]).exec(decoupled=True)]": "[{'Y': [0.0]}, (1, 'gave up')]",
    "pb.is_model_ready('double', 'one')": "TritonModelException: Failed to check model",
    "pb.is_model_ready('double', '-1')": "True",
    "pb.load_model('missing')": "TritonModelException: Failed to load model:",
    "pb.load_model('spare', config='{')": "TritonModelException: Failed to load model:",
    "pb.load_model('spare', files={'file:1/model.py': b''})": "TritonModelException: Failed to load model:",
}
# The names that only Despina offers. Triton offers none that Despina lacks.
MORE_NAMES = {
    "pb": ["InferenceResponseSender", "InferenceTrace", "MemoryType", "Metric", "ResponseIterator"],
    "pb.InferenceResponse": ["parameters"],
    "pb.TritonModelException": ["message"],
    "pb.PreferredMemory": ["preferred_device_id"],
    "call('counting', [0, 0]).exec(decoupled=True)": ["cancel"],
}
