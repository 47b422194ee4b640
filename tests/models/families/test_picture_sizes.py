"""Pictures get the sizes that the models' own processors give them."""

import numpy as np
import pytest

from shardline.models.families.towers.sizing import AreaRange, FixedArea, Size, Tiles

SIZES = [Size(*each) for each in np.exp(np.random.default_rng(0).uniform(3.3, 8.5, (500, 2))).astype(int).tolist()]


def test_qwen_keeps_a_size_within_its_range():
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    for size in SIZES:
        assert AreaRange(32, 2**16, 2**22).fit(size).pieces == [smart_resize(*size[::-1], 32, 2**16, 2**22)[::-1]]


def test_gemma_4_fills_its_area():
    from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

    for size in (*SIZES, Size(9000, 3), Size(3, 9000)):
        expected = get_aspect_ratio_preserving_size(size.height, size.width, 16, 9 * 280, 3)
        assert FixedArea(48, 280 * 48**2).fit(size).pieces == [expected[::-1]]


def test_smolvlm_cuts_as_many_tiles():
    from transformers import Idefics3ImageProcessorPil

    processor = Idefics3ImageProcessorPil(size={"longest_edge": 2048}, max_image_size={"longest_edge": 512})
    for size in SIZES:
        _, rows, columns = processor.get_number_of_image_patches(size.height, size.width)
        assert Tiles(2048, 512, is_split=True).fit(size).steps[-1] == (512 * columns, 512 * rows)


@pytest.mark.parametrize("sizing", [AreaRange(32, 2**14, 2**14), AreaRange(32, 1, 32**2), FixedArea(32, 32**2)])
def test_no_shape_outgrows_the_area_or_vanishes(sizing):
    for size in (*SIZES, Size(1, 1), Size(32_768, 1), Size(1, 32_768)):
        [(width, height)] = sizing.fit(size).pieces
        assert 0 < width * height <= sizing.max_area and width % 32 == height % 32 == 0
