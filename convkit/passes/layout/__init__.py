"""Chooses the axis order of each op, so that few transposes are left."""

from .io_layout import CHANNELS_LAST, as_stored, channels_first_images, make_images_channels_last
from .optimise import optimise_layout

__all__ = ["CHANNELS_LAST", "as_stored", "channels_first_images", "make_images_channels_last", "optimise_layout"]
