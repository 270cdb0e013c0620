"""A MetaTensor's voxels stay where they are in the patient."""

import nibabel
import numpy as np
import pytest
import torch
from jobs import distinct
from libraries import assert_close, assert_same

from anypad import compat, map_overlap, nn, pad, pad_adjoint, pad_batch, pad_to, unpad, window

pytestmark = pytest.mark.slow  # MONAI takes seconds to import.
AFFINE = np.array([[0, 2, 0, 1], [-3, 0, 0, 5], [0, 1, 4, 7], [0, 0, 0, 1.0]])
SPACE = 1, 2, 3


@pytest.fixture(scope="module")
def monai():
    import monai

    return monai


@pytest.fixture
def scan(monai):
    return monai.data.MetaTensor(distinct((2, 3, 4, 5)), AFFINE, {"name": "scan"})


def origin(x):
    return x.affine[..., :3, 3].tolist()


def test_a_known_origin(monai):
    x = monai.data.MetaTensor(torch.ones(1, 2, 2, 2), np.diag([2.0, 2, 2, 1]))
    assert (origin(pad(x, 4, axes=SPACE)), origin(x)) == ([-8] * 3, [0] * 3)


def test_each_function_moves_the_affine_as_monai_does(monai, scan):
    theirs = monai.transforms.BorderPad([1, 2, 0, 1, 3, 0])(scan)
    widths = {1: (1, 2), 2: (0, 1), 3: (3, 0)}
    out = monai.data.MetaTensor(torch.zeros_like(theirs.as_tensor()))
    plane = scan[:1, :, :, 0]
    pairs = [
        (pad(scan, widths), theirs),
        (pad(scan, widths, out=out), theirs),
        (window(scan, (-1, 0, -3), (6, 5, 8), axes=SPACE), theirs),
        (unpad(theirs, widths), scan),
        (pad_adjoint(theirs, widths), scan),
        (pad_to(scan, 7, side="both", axes=SPACE)[0], monai.transforms.SpatialPad(7)(scan)),
        (pad(plane, 1, axes=(1, 2)), monai.transforms.BorderPad(1)(plane)),
    ]
    for found, expected in pairs:
        assert_same(found.as_tensor(), expected.as_tensor())
        assert_close(found.affine, expected.affine)
        assert found.meta["name"] == "scan"


def test_each_item_of_a_batch_keeps_its_own(monai, scan):
    other = monai.data.MetaTensor(distinct((2, 2, 2, 2)), np.eye(4), {"name": "other"})
    batch, mask = pad_batch([scan, other], side="before", axes=SPACE)
    assert (origin(batch), type(mask)) == ([[1, 5, 7], [-1, -2, -3]], torch.Tensor)
    assert [item.meta["name"] for item in monai.data.decollate_batch(batch)] == ["scan", "other"]
    assert origin(pad(batch, {2: 1})) == [[1, 8, 7], [-2, -2, -3]]
    with pytest.raises(ValueError, match="affine for each item"):
        pad(batch, 1)


def test_layers_leave_it_as_pytorchs_do(scan):
    x = scan.float()
    calls = [
        nn.CircularPad3d(1),
        nn.Pad(1, "reflect"),
        nn.Conv3d(2, 2, 3, padding=1, padding_mode="symmetric"),
        nn.ConvTranspose3d(2, 2, 3, padding=1, padding_mode="circular"),
        lambda x: compat.torch_pad(x, (1, 1)),
        lambda x: map_overlap(torch.neg, x, 1, "wrap"),
    ]
    assert [origin(call(x)) for call in calls] == [origin(x)] * len(calls)


def test_gradients_flow(monai):
    x = torch.ones(1, 2, requires_grad=True)
    pad(monai.data.MetaTensor(x), {1: (3, 0)}, "edge").sum().backward()
    assert x.grad.tolist() == [[4, 1]]


def test_an_image_as_it_was_read(monai, tmp_path):
    def read(shape, **options):
        nibabel.save(nibabel.Nifti1Image(np.ones(shape), AFFINE), tmp_path / "scan.nii")
        return monai.transforms.LoadImage(**options)(tmp_path / "scan.nii")

    moved = (AFFINE @ [-1, -1, -1, 1])[:3].tolist()
    assert origin(pad(read((3, 4, 5)), 1)) == moved
    for shape in [(3, 4, 5), (3, 4, 5, 2)]:
        assert origin(pad(read(shape, ensure_channel_first=True), 1, axes=SPACE)) == moved
    with pytest.raises(ValueError, match="EnsureChannelFirst"):
        pad(read((3, 4, 5, 2)), 1, axes=(0, 1, 2))


def test_the_spatial_axes_are_the_last(monai, scan):
    widths = {-3: (1, 0), -2: (2, 0), -1: (3, 0)}
    expected = (AFFINE @ [-1, -2, -3, 1])[:3].tolist()
    for x in (scan[None], scan[0], scan.argmax(0), torch.stack([scan, scan])):
        assert origin(pad(x, widths)) == expected
    bare = monai.data.MetaTensor(torch.ones(3, 4, 5), AFFINE)
    unclear = [(scan.permute(1, 2, 3, 0), (0, 1, 2)), (scan[..., 0], (1, 2)), (bare, None)]
    for x, axes in [*unclear, (scan[..., None], SPACE)]:
        with pytest.raises(ValueError, match="not clear which axes"):
            pad(x, 1, axes=axes)


def test_a_block_knows_where_its_halo_lies(scan):
    seen = []
    map_overlap(lambda block: seen.append(origin(block)) or block, scan, 1, axes=SPACE)
    assert seen == [origin(pad(scan, 1, axes=SPACE))]


@pytest.mark.parametrize("mode", ["zeros", "circular"])
def test_tiles_keep_the_metadata(monai, scan, mode):
    batch = monai.data.list_data_collate([monai.transforms.SpatialPad(9)(scan).float()] * 2)
    layer = nn.Conv3d(2, 1, 3, padding=1, padding_mode=mode).eval()
    y = nn.run_tiled(layer, batch, (5, 9, 9))
    assert (y.is_batch, y.meta["name"], origin(y)) == (True, ["scan"] * 2, origin(batch))
    assert y.applied_operations == batch.applied_operations
    assert_close(y.as_tensor(), layer(batch).as_tensor(), 1e-5)


def test_pending_operations_are_refused(monai, scan):
    with pytest.raises(ValueError, match="apply_pending"):
        pad(monai.transforms.Flip(0, lazy=True)(scan), 1)


def test_monai_inverts_its_transforms_only_once_the_pad_is_undone(monai, scan):
    flip, later = monai.transforms.Flip(0), monai.transforms.Compose([monai.transforms.Flip(1)])
    earlier = monai.transforms.Compose([monai.transforms.BorderPad(1), flip])
    x, widths = earlier(scan), {1: (2, 0), 3: (0, 1)}
    y = later.inverse(later(pad(pad(x, widths, "edge"), {2: 1})))
    for invert in (flip.inverse, earlier.inverse, monai.transforms.Invert(earlier)):
        for padded in (y, pad(x, widths), unpad(x, widths), window(x, 1, 5, axes=1)):
            with pytest.raises(RuntimeError) as caught:
                invert(monai.transforms.utils.reset_ops_id(padded.clone()))
            assert "anypad.unpad" in str(caught.value.__cause__ or caught.value)
    back = unpad(y, {**widths, 2: 1})
    assert back.applied_operations == x.applied_operations
    assert map_overlap(torch.neg, x, 1, axes=SPACE).applied_operations == x.applied_operations
    assert_same(earlier.inverse(back).as_tensor(), scan.as_tensor())
    assert len(x.applied_operations) == 2


def test_each_item_of_a_batch_records_its_pad(monai, scan):
    flip = monai.transforms.Flip(0)
    batch = pad(pad_batch([flip(scan), scan], (4, 4, 5), axes=SPACE)[0], {2: (1, 0)})
    flipped, plain = monai.data.decollate_batch(batch)
    with pytest.raises(RuntimeError, match="anypad"):
        flip.inverse(flipped)
    assert_same(flip.inverse(unpad(flipped, {1: 1})).as_tensor(), scan.as_tensor())
    assert plain.applied_operations == []
