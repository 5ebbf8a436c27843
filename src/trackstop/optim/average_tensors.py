"""The tensors of an average: updating them, and exchanging them with the model's."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from trackstop.checkpoints.statefile import Shard
from trackstop.checkpoints.weights import laid_out_like
from trackstop.compat.torch import inner_tensors, lerp_all
from trackstop.model.shards import is_sharded, local
from trackstop.model.unwrap import plain_key, unwrap

_STATISTICS = ("running_mean", "running_var")


def averageable(model: nn.Module) -> dict[str, Tensor]:
    """The parameters of `model`, frozen or not, and its norms' statistics, by their plain names.

    Any other buffer may be a mask, a queue or a total, whose mean would be none of those. If it is
    a statistic after all, its present value is a sound one for the average too.
    """
    module = unwrap(model)
    tensors: list[tuple[str, Tensor]] = list(module.named_parameters())
    for name, buffer in module.named_buffers():
        if name.rpartition(".")[2] in _STATISTICS:
            tensors.append((name, buffer))
    return {plain_key(name): each for name, each in tensors if has_plain_values(each)}


def has_plain_values(tensor: Tensor) -> bool:
    """Whether `tensor` is dense and holds fractions, unlike a lazy or a quantized one."""
    is_subclass = type(tensor) not in (nn.Parameter, Tensor) and not is_sharded(tensor)
    if is_subclass and (nn.parameter.is_lazy(tensor) or inner_tensors(tensor)):
        return False
    dtype = tensor.dtype
    has_fractions = (dtype.is_floating_point or dtype.is_complex) and dtype.itemsize > 1
    return has_fractions and tensor.layout == torch.strided


class AveragedTensors:
    """One average for each tensor that has been trained, in at least single precision.

    Each method takes the model's `live` tensors by name. Of a sharded one, this rank's piece is
    averaged.

    Args:
        device: Where the averages are kept; None for beside their tensors.
        sparse_weights: Weights whose average is zero wherever they are.
    """

    def __init__(self, device: str | torch.device | None, sparse_weights: Sequence[Tensor]) -> None:
        self._device = None if device is None else torch.empty(0, device=device).device
        self._sparse = set(map(id, sparse_weights))
        self._averages: dict[str, Tensor] = {}
        # While the model holds the average: where the training values of each tensor are.
        self._training: dict[str, Tensor] = {}

    @torch.inference_mode(False)
    @torch.no_grad()
    def update(self, live: Mapping[str, Tensor], changing: Iterable[str], weight: float) -> None:
        """Move each average by `weight` towards its tensor. Those `changing` get one if need be."""
        earlier, self._averages = self._averages, {}
        averages, targets = [], []
        wanted = earlier.keys() | changing
        for name, tensor in live.items():
            if name not in wanted:
                continue
            values, average = local(tensor), earlier.pop(name, None)
            device, dtype = self._place_for(values)
            if average is None or average.shape != values.shape:
                self._averages[name] = values.to(device, dtype, copy=True)
                continue
            if average.device != device or average.dtype != dtype:  # The model has been moved.
                average = average.to(device, dtype)
            self._averages[name] = average
            if values.device == device and values.dtype == dtype:
                averages.append(average)
                targets.append(values)
            else:  # One at a time, so that there is never a second copy of them all.
                average.lerp_(values.to(device, dtype), weight)
        if averages:
            lerp_all(averages, targets, weight)
        if self._sparse:
            self._copy_zeros(live)

    @torch.inference_mode(False)
    @torch.no_grad()
    def swap_in(self, live: Mapping[str, Tensor]) -> None:
        """Write the averages into `live`, and keep its values in their place."""
        for name, values, average in self._pairs(live):
            training = values.to(average.device, copy=True)
            # An infinite weight, such as a forbidden transition of a CRF, has no finite average.
            if average.sum().isnan():
                average.copy_(torch.where(average.isnan(), training, average))
            self._training[name] = training
            values.copy_(average)
            if training.dtype == average.dtype:  # A narrower tensor cannot give its average back.
                self._training[name] = average.copy_(training)

    @torch.inference_mode(False)
    @torch.no_grad()
    def swap_out(self, live: Mapping[str, Tensor], loaded: Collection[int]) -> None:
        """Undo `swap_in`. Tensors whose id is in `loaded` stay, and become their own average."""
        # Backwards, for parameters that share their memory.
        for name, training in reversed(list(self._training.items())):
            values = local(live[name]) if name in live else None
            if values is None or values.shape != training.shape:
                del self._averages[name]
            elif id(live[name]) in loaded:
                self._averages[name].copy_(values)
            elif training is self._averages[name]:
                average = values.to(training, copy=True)
                values.copy_(training)
                training.copy_(average)
            else:
                values.copy_(training)
            del self._training[name]

    @torch.inference_mode(False)
    @torch.no_grad()
    def restart(self, live: Mapping[str, Tensor]) -> None:
        """Make the average of each of `live` its present value."""
        for _, values, average in self._pairs(live):
            average.copy_(values)

    def clear(self) -> None:
        """Forget them all."""
        self._averages = {}

    def state_dict(self) -> dict[str, Tensor]:
        """The averages themselves."""
        return dict(self._averages)

    def whole(self, live: Mapping[str, Tensor], *, gather: bool) -> dict[str, Tensor]:
        """Copies on the CPU. Shards are left out, unless every rank asks to `gather` them."""
        averages = {name: average for name, _, average in self._pairs(live)}
        return _whole_copies(averages, live, gather)

    def whole_values(self, live: Mapping[str, Tensor], *, gather: bool) -> dict[str, Tensor]:
        """As `whole`, but of the tensors in `live` that have an average."""
        return _whole_copies({name: values for name, values, _ in self._pairs(live)}, live, gather)

    @torch.inference_mode(False)
    @torch.no_grad()
    def load_state_dict(self, stored: Mapping[str, Tensor], live: Mapping[str, Tensor]) -> None:
        """Undo `state_dict` or `whole`."""
        self._averages = {}
        for name, average in stored.items():
            if (tensor := live.get(name)) is not None:
                piece = _own_piece(average, tensor)
                self._averages[name] = piece.to(*self._place_for(tensor), copy=True)

    def _place_for(self, values: Tensor) -> tuple[torch.device, torch.dtype]:
        dtype = values.dtype if values.dtype.itemsize >= 4 else torch.float32
        return self._device or values.device, dtype

    def _pairs(self, live: Mapping[str, Tensor]) -> list[tuple[str, Tensor, Tensor]]:
        """Name, values and average of those that have one."""
        known = ((name, local(each)) for name, each in live.items() if name in self._averages)
        pairs = [(name, values, self._averages[name]) for name, values in known]
        return [(name, values, mean) for name, values, mean in pairs if values.shape == mean.shape]

    def _copy_zeros(self, live: Mapping[str, Tensor]) -> None:
        sparse = {name: each for name, each in live.items() if id(each) in self._sparse}
        for _, values, average in self._pairs(sparse):
            average.masked_fill_((values == 0).to(average.device), 0)


@torch.no_grad()
def put_values(stored: Mapping[str, Tensor], live: Mapping[str, Tensor]) -> None:
    """Undo `AveragedTensors.whole_values`."""
    for name, values in stored.items():
        if (tensor := live.get(name)) is not None:
            local(tensor).copy_(_own_piece(values, tensor))


@torch.no_grad()
def _whole_copies(
    pieces: Mapping[str, Tensor], live: Mapping[str, Tensor], gather: bool
) -> dict[str, Tensor]:
    copies = {}
    for name, piece in pieces.items():
        tensor = live[name]
        if not is_sharded(tensor):
            copies[name] = piece.to("cpu", copy=True)
        elif gather:
            shard = Shard(piece.to(tensor.device), tensor.shape, ())
            copies[name] = laid_out_like(shard, tensor).full_tensor().to("cpu", copy=True)
    return copies


def _own_piece(stored: Tensor, live: Tensor) -> Tensor:
    return stored if stored.shape == local(live).shape else local(laid_out_like(stored, live))
