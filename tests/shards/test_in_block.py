"""The prepared steps of a halo, for every block of any split. No process is started."""

import numpy as np
from effort import examples
from hypothesis import given
from hypothesis import strategies as st
from jobs import EVERY, chunked, grid_jobs, jobs
from libraries import assert_close

from anypad._api.requests import plan_call, read_pad
from anypad._backends.numpy.backend import NUMPY
from anypad._engines.portable.blocks import cut
from anypad._spec.fills import distinct_fills
from anypad._steps.boxes import Blocks, as_index, lengths, relative
from anypad._steps.halos import halos_of, stand_ins, with_halos
from anypad._steps.in_block import passed_pieces, steps_in_block


@examples(2)
@given(
    jobs(EVERY, ranks=(1, 3), sizes=(1, 7), widths=(0, 9)) | grid_jobs(EVERY, least=0), st.data()
)
def test_each_block_gets_its_box(job, data):
    x = job.data()
    _, plan, fills = plan_call(x, read_pad, (job.widths, job.modes, None, None))
    blocks, kit = Blocks.of(data.draw(chunked(x)).chunks), NUMPY.toolkit(x)
    wanted, operands = with_halos(blocks, plan), distinct_fills(fills)
    halos = halos_of(plan, stand_ins(fills), blocks, wanted, kit.info, is_tracked=False)
    index = data.draw(st.sampled_from([*blocks.indices()]))
    halo, block = halos.halo(index), x[as_index(blocks.box(index))]
    for piece in [halo.pieces[number] for number in passed_pieces(halo)]:
        owner = tuple(np.add(index, piece.offset))
        operands.append(cut(kit, x[as_index(blocks.box(owner))], piece).copy())
    steps = steps_in_block(halo, block.shape, len(distinct_fills(fills)))
    for engine in NUMPY.native_engine(x), None:
        box = np.full(lengths(halo.box), np.nan)
        layouts = NUMPY.layout(block), NUMPY.layout(box)
        NUMPY.prepare_actions(x, engine, steps, layouts, layouts[1], operands)(
            block, box, *operands
        )
        assert_close(box, job.expected(x)[as_index(relative(halos.box(index), plan.box))])
