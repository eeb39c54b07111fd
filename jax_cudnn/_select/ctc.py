"""Whether cuDNN should be faster than XLA, for a CTC loss as it is used."""

from jax_cudnn._select.thresholds import Ctc
from jax_cudnn._shapes import Size, is_symbolic
from jax_cudnn._transforms import Use


def cudnn_beats_xla(batch: Size, frames: Size, labels: Size, use: Use) -> bool:
    sequences = batch * use.copies
    if is_symbolic(sequences, frames, labels):
        return True
    return not (
        frames < Ctc.FEWEST_FRAMES
        or (sequences > Ctc.MANY_SEQUENCES and labels < Ctc.FEWEST_LABELS_OF_MANY)
        or (sequences < Ctc.FEW_SEQUENCES and labels > Ctc.MOST_LABELS_OF_FEW)
        or (not use.training and labels > Ctc.MOST_LABELS_IN_INFERENCE)
    )
