"""What a release stored opens in every later one.

Each file in stored/ was written by the release that it is named after, and is never changed.
`PYTHONPATH=tests/support python tests/release/test_stored.py` adds those that the installed version
lacks.
"""

import copy
import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import styles
import torch

import anypad
from anypad import Constant, Dirichlet, LinearRamp, Neumann, Pole, Sides, Statistic, compat, nn, pad
from anypad.audit import audit

FOLDER = Path(__file__).with_name("stored")
RELEASES = ["0.1.0", "0.2.0", "0.3.0"]
UNREVERTIBLE = {"0.1.0", "0.2.0"}  # These kept no record of a model as it was.
MODULES = [anypad, nn, compat, anypad.audit]


def modes():
    return [
        *(Constant(2.5), Dirichlet(1), Neumann(2, 0.5), LinearRamp(3), Statistic("median", 2)),
        *(Pole(-1, on_grid=True, sign=-1), Sides("reflect", Constant(1))),
        *(anypad.Robin(2, 3, 4, 0.5, on_grid=True), Dirichlet(1, on_grid=True)),
        *(anypad.Reflect(-1), anypad.Symmetric(-1), anypad.Circular(2.0, torch.ones(()))),
        Sides(0, anypad.NorthFold(-1, "T", "U", sign=-1)),
        *(anypad.Linear([[3, -3, 1], [6, -8, 3]], 0.5), anypad.Extrapolate(2), Pole(-1)),
        *(anypad.Circular(on_grid=True), Neumann(2, torch.tensor(0.5), degree=2)),
        anypad.Robin(torch.tensor(2.0), 3, 4, degree=2),
    ]


def shifted(x):
    return torch.nn.functional.pad(x, (1, 0, 0, 1))


def layers():
    plain = torch.nn.Sequential(
        torch.nn.ZeroPad2d(1), torch.nn.Conv2d(2, 2, 3, padding=1), torch.nn.MaxPool2d(3, 2, 1)
    )
    return [
        nn.Pad(1, ["constant", "circular"], value=torch.nn.Parameter(torch.ones(())), axes=(2, 3)),
        *(nn.ConstantPad2d(1, 4.0), nn.CircularPad1d((7, 0)), nn.ReflectionPad3d(1)),
        nn.Conv2d(2, 2, 3, 2, "same", padding_mode=(Dirichlet(torch.ones(())), "partial")),
        nn.ConvTranspose2d(2, 2, 3, 2, "centered", padding_mode=[Pole(-1), "circular"]),
        nn.MaxPool2d(2, 1, "causal", padding_mode="replicate"),
        nn.AvgPool2d(3, 1, [(0, 1), 1], padding_mode=(None, "circular")),
        nn.convert(plain, ("reflect", "circular"), functional=False),
        nn.convert(torch.nn.Upsample(None, 2, "bilinear"), (None, "circular")),
        nn.convert(torch.fx.symbolic_trace(shifted), ("circular", "circular")),
        nn.ConvTranspose2d(2, 2, 4, 2, "causal"),
    ]


def models():
    """Models whose own code pads, each with an input."""
    image = torch.rand(1, 3, 8, 12)
    return [
        (styles.MixNet(), image),
        (styles.EfficientViT(), image),
        (styles.Vocos(), torch.rand(1, 4, 9)),
    ]


def results(x, modes, layers):
    with torch.no_grad():
        return [*[pad(x, {-2: 2}, mode) for mode in modes], *[layer(x) for layer in layers]]


def calls():
    """Calls that have all their arguments, as a data loader or a process pool keeps them."""
    x, faces = np.arange(12.0).reshape(3, 4) ** 2, np.arange(96.0).reshape(12, 2, 2, 2) ** 2
    strip = anypad.Faces(0, {(0, "right"): (1, "top", True)}, outside=-1)
    grids = anypad.HEALPix(0), anypad.CubedSphere(0, "belt", corners=0, vector_axis=1), strip
    return [
        partial(pad, x, 1, [Pole(1, sign=-1), "circular"]),
        partial(pad, x, (2, 0), Sides(Dirichlet(1), "edge")),
        partial(anypad.pad_adjoint, x, 1, "wrap"),
        partial(anypad.pad_to, x, multiple_of=(4, 8), mode=Statistic("mean", 2)),
        partial(anypad.pad_batch, [x, x[:1]], axes=0, value=7),
        partial(anypad.conv_padding, 6, 3, "same", stride=2),
        partial(compat.numpy_pad, x, 2, "linear_ramp", end_values=3),
        partial(compat.torch_pad, x, (1, 2), "reflect"),
        partial(anypad.window, x, -2, 5, anypad.Circular(offset=1)),
        partial(anypad.map_overlap, np.negative, x, 1, "edge"),
        *[partial(pad, faces, 1, grid, axes=(2, 3)) for grid in grids],
        partial(anypad.correlate, x, [[1, 2], [3, 5]], [Dirichlet(1, degree=2), "circular"]),
    ]


def findings(report):
    fields = (
        "name",
        "mode",
        "input_size",
        "output_size",
        "padding",
        "consumed",
        "stride",
        "uneven",
    )
    layers = [[getattr(layer, field) for field in fields] for layer in report.layers]
    return layers, report.input_size, report.even_sizes, report.foveation, report.unfollowed


def stored_objects(release):
    return pickle.loads((FOLDER / f"{release}.pickle").read_bytes())


@pytest.mark.parametrize("release", RELEASES)
def test_pickled_functions_are_todays(release):
    stored = stored_objects(release)
    public = {name: getattr(module, name) for module in MODULES for name in module.__all__}
    assert {"pad", "set_num_threads", "convert", "audit"} <= stored["public"].keys()
    assert stored["public"].items() <= public.items()
    np.testing.assert_equal([call() for call in stored["calls"]], stored["results"])


@pytest.mark.parametrize("release", RELEASES)
def test_a_pickled_report_is_whole(release):
    stored = stored_objects(release)
    report = stored["report"]
    np.testing.assert_equal(findings(report), stored["findings"])
    assert "uneven" in repr(report) and "of the input" in repr(report)
    geometry = (None, None) if release == "0.1.0" else ((2, 2), ((3, 0), (3, 0)))
    assert (report.stride, report.reach) == geometry
    assert report.plot().axes


@pytest.mark.parametrize("release", RELEASES)
def test_pickles_and_state_dicts_give_what_they_gave(release):
    stored = torch.load(FOLDER / f"{release}.pt", weights_only=False)
    found = results(stored["x"], stored["modes"], stored["layers"])
    torch.testing.assert_close(found, stored["results"])
    if release in UNREVERTIBLE:
        with pytest.raises(ValueError, match="earlier release"):
            nn.revert(stored["layers"][8])
    rebuilt = layers()[: len(stored["states"])]
    for layer, state in zip(rebuilt, stored["states"], strict=True):
        layer.load_state_dict(state)
    torch.testing.assert_close(results(stored["x"], stored["modes"], rebuilt), stored["results"])


def test_a_causal_transposed_convolution_gives_what_it_gave():
    stored = torch.load(FOLDER / "0.2.0-causal.pt", weights_only=False)
    for layers in (stored["layers"], pickle.loads(pickle.dumps(stored["layers"]))):
        torch.testing.assert_close([layer(stored["x"]) for layer in layers], stored["results"])


def test_a_model_keeps_the_axes_that_its_release_took_for_spatial():
    """These had their row of ones, their time and their frames padded by the shape alone."""
    stored = torch.load(FOLDER / "0.2.0-models.pt", weights_only=False)
    for model, x, expected in stored:
        for twin in (model, pickle.loads(pickle.dumps(model))):
            torch.testing.assert_close([twin(x), twin(x)], [expected] * 2)
        with pytest.raises(ValueError, match="earlier release"):
            nn.revert(model)
    for model, x, expected in stored[:2]:
        assert not torch.allclose(nn.convert(model, "circular")(x), expected)


@pytest.mark.parametrize("release", sorted({*RELEASES} - UNREVERTIBLE))
def test_a_converted_model_keeps_its_boundary_and_can_be_reverted(release):
    for stored in torch.load(FOLDER / f"{release}-models.pt", weights_only=False):
        for model in (stored["unused"], stored["used"]):
            torch.testing.assert_close(model(stored["x"]), stored["circular"])
            torch.testing.assert_close(nn.revert(model)(stored["x"]), stored["original"])


def test_this_version_has_stored_its_files():
    assert anypad.__version__ == RELEASES[-1]


def test_what_is_pickled_today_is_not_migrated():
    x, made = torch.rand(1, 2, 4, 6), layers()
    twins = pickle.loads(pickle.dumps([modes(), made]))
    torch.testing.assert_close(results(x, *twins), results(x, modes(), made))
    report = audit(made[8], (1, 2, 8, 8))
    assert repr(pickle.loads(pickle.dumps(report))) == repr(report)


def store_layers(file):
    contents = {"x": torch.rand(1, 2, 4, 6), "modes": modes(), "layers": layers()}
    contents["results"] = results(**contents)
    contents["states"] = [layer.state_dict() for layer in contents["layers"]]
    torch.save(contents, file)


@torch.no_grad()
def store_models(file):
    """A model learns its spatial axes at its first call, so each is stored before and after."""
    contents = []
    for model, x in models():
        entry = {"x": x, "original": model.eval()(x)}
        entry["unused"] = copy.deepcopy(nn.convert(model, "circular"))
        contents.append(entry | {"circular": model(x), "used": model})
    torch.save(contents, file)


def store_objects(file):
    report = audit(layers()[8], (1, 2, 8, 8))
    contents = {
        "public": {name: getattr(module, name) for module in MODULES for name in module.__all__},
        "calls": calls(),
        "results": [call() for call in calls()],
        "report": report,
        "findings": findings(report),
    }
    pickle.dump(contents, file)


if __name__ == "__main__":
    writers = {".pt": store_layers, "-models.pt": store_models, ".pickle": store_objects}
    for ending, store in writers.items():
        path = FOLDER / f"{anypad.__version__}{ending}"
        if not path.exists():
            with path.open("xb") as file:
                store(file)
