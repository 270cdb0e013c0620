"""What a release stored opens in every later one.

Each file in stored/ was written by the release that it is named after, and is never changed.
`python tests/test_stored.py` adds the one for the installed version.
"""

import importlib.metadata
from pathlib import Path

import pytest
import torch

from anypad import Constant, Dirichlet, LinearRamp, Neumann, Pole, Sides, Statistic, nn, pad

FOLDER = Path(__file__).with_name("stored")


def modes():
    return [
        *(Constant(2.5), Dirichlet(1), Neumann(2, 0.5), LinearRamp(3), Statistic("median", 2)),
        *(Pole(-1, on_grid=True, sign=-1), Sides("reflect", Constant(1))),
    ]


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
        nn.convert(plain, ("reflect", "circular")),
    ]


def results(x, modes, layers):
    with torch.no_grad():
        return [*[pad(x, {-2: 2}, mode) for mode in modes], *[layer(x) for layer in layers]]


@pytest.mark.parametrize("release", ["0.1.0"])
def test_pickles_and_state_dicts_give_what_they_gave(release):
    stored = torch.load(FOLDER / f"{release}.pt", weights_only=False)
    found = results(stored["x"], stored["modes"], stored["layers"])
    torch.testing.assert_close(found, stored["results"])
    rebuilt = layers()[: len(stored["states"])]
    for layer, state in zip(rebuilt, stored["states"], strict=True):
        layer.load_state_dict(state)
    torch.testing.assert_close(results(stored["x"], stored["modes"], rebuilt), stored["results"])


def test_pickles_name_no_private_module(tmp_path):
    torch.save([modes(), layers()], tmp_path / "all.pt")
    names = torch.serialization.get_unsafe_globals_in_checkpoint(tmp_path / "all.pt")
    assert {name.rpartition(".")[0] for name in names if "anypad" in name} == {
        "anypad",
        "anypad.nn",
    }


if __name__ == "__main__":
    contents = {"x": torch.rand(1, 2, 4, 6), "modes": modes(), "layers": layers()}
    contents["results"] = results(**contents)
    contents["states"] = [layer.state_dict() for layer in contents["layers"]]
    with (FOLDER / f"{importlib.metadata.version('anypad')}.pt").open("xb") as file:
        torch.save(contents, file)
