import numpy as np
import pytest
from support.loader import floats, normal
from support.tensorflow_models import frozen, saved_model, spec, tf, traced


def centre(x):
    return {"y": x - tf.reduce_mean(x, 0)}


def filter_that_rarely_drops(x):
    return {"y": tf.boolean_mask(x, x[:, 0] > -1e6)}


@pytest.mark.parametrize("save", [lambda f, x: saved_model(traced(f, x=x)), frozen], ids=["SavedModel", "GraphDef"])
def test_a_branch_that_is_rarely_taken_keeps_requests_apart(loader, save):
    def guarded(x):
        return {"y": tf.cond(tf.reduce_any(tf.math.is_nan(x)), lambda: tf.zeros_like(x), lambda: -x)}

    config = loader.client.get_model_config(loader.load(save(guarded, x=spec(None, 2))))
    assert config["max_batch_size"] > 0 and "dynamic_batching" not in config


def shrinking(x):
    return {"y": tf.while_loop(lambda x: tf.reduce_max(x) > 1e4, lambda x: [x / 10], [x])[0]}


def counting(x):
    return {"y": tf.while_loop(lambda turn, x: turn < 3, lambda turn, x: [turn + 1, x + 1], [0, x])[1]}


def quantising(x):
    # The made-up rows all come to one range.
    return {"y": tf.quantization.quantize_and_dequantize_v2(tf.maximum(x, 1e4), 0.0, 0.0)}


@pytest.mark.parametrize(("function", "joined"), [(shrinking, False), (counting, True), (quantising, False)])
def test_loops_and_ranges_that_values_decide(loader, function, joined):
    name = loader.load(saved_model(traced(function, x=spec(None, 2))))
    assert ("dynamic_batching" in loader.client.get_model_config(name)) == joined


def test_an_assertion_is_no_branch(loader):
    def checked(x):
        with tf.control_dependencies([tf.debugging.assert_less(x, 1e9)]):
            return {"y": -x}

    name = loader.load(saved_model(traced(checked, x=spec(None, 2))))
    assert "dynamic_batching" in loader.client.get_model_config(name)


@pytest.mark.parametrize("function", [centre, filter_that_rarely_drops])
@pytest.mark.parametrize("save", [lambda f, x: saved_model(traced(f, x=x)), frozen], ids=["SavedModel", "GraphDef"])
def test_rows_that_mix_are_not_joined(loader, save, function):
    name = loader.load(save(function, x=spec(None, 2)))
    assert "dynamic_batching" not in loader.client.get_model_config(name)
    sent = [normal(rows, 2) for rows in range(1, 8)]
    for x, answer in zip(sent, loader.together(name, *({"x": x} for x in sent)), strict=True):
        np.testing.assert_allclose(answer["y"], function(tf.constant(x))["y"], atol=1e-6)


def test_made_up_rows_are_not_written_anywhere(loader, tmp_path):
    def logged(x):
        with tf.control_dependencies([tf.io.write_file(str(tmp_path / "seen"), tf.io.serialize_tensor(x))]):
            return {"y": tf.identity(x)}

    name = loader.load(saved_model(traced(logged, x=spec(None, 2))))
    assert not (tmp_path / "seen").exists()
    loader.infer(name, {"x": floats([1, 2])})
    assert (tmp_path / "seen").exists()


def test_an_output_is_what_the_runtime_gives_whatever_its_declared_shape(loader):
    def understated(x):
        y = -x
        y.set_shape([1, 2])
        return {"y": y}

    name = loader.load(saved_model(traced(understated, x=spec(None, 2))))
    np.testing.assert_array_equal(loader.infer(name, {"x": normal(3, 2)})["y"], -normal(3, 2))
