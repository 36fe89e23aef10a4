"""Shapes are checked once, and those in use stay remembered."""

from despina_openvino import compiled
from despina_openvino.runtime import ov


def test_a_variety_of_shapes_does_not_evict_one_in_use(monkeypatch):
    checked = []

    class Counted(ov.Model):
        def clone(self):
            checked.append(width)
            return super().clone()

    monkeypatch.setattr(compiled, "_MOST_REMEMBERED", 4)
    x = ov.opset13.parameter([-1, -1], ov.Type.f32)
    model = compiled.Compiled(Counted([ov.opset13.relu(x)], [x]), lambda model: model, batched=True)
    for other in range(2, 20):
        for width in (1, other):
            model.check({0: (other, width)})
    assert checked == list(range(1, 20))
