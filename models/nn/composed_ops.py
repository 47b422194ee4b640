"""The dense operations, composed of primitives, for NumPy and TensorRT."""

from abc import ABC, abstractmethod
from typing import Generic

from shardline.models.layer_configs import Activation
from shardline.models.nn.ops import Projection, Tensor
from shardline.models.nn.weights import Weight


class ComposedOps(ABC, Generic[Tensor]):
    """Implements those of DenseOps that NumPy and TensorRT compose alike."""

    def linear(self, x: Tensor, projection: Projection[Tensor], activation: Activation | None = None) -> Tensor:
        y = self.add(self.matmul(x, projection.weight), projection.addend, projection.bias)
        return self.activate(y, activation) if activation else y

    def gated_linear(
        self, x: Tensor, gate: Projection[Tensor], up: Projection[Tensor], activation: Activation
    ) -> Tensor:
        return self.multiply(self.linear(x, gate, activation), self.linear(x, up))

    def norm(self, x: Tensor, scale: Weight, bias: Weight | None, eps: float, addend: Tensor | None = None) -> Tensor:
        return self.add(self.rms_norm(x, scale, eps) if bias is None else self.layer_norm(x, scale, bias, eps), addend)

    def add(self, x: Tensor, addend: Tensor | None, bias: Weight | None = None) -> Tensor:
        x = x if bias is None else self.sum(x, self.vector(bias))
        return x if addend is None else self.sum(addend, x)

    def scale_by(self, x: Tensor, multiplier: Weight) -> Tensor:
        return self.multiply(x, self.vector(multiplier))

    @abstractmethod
    def activate(self, x: Tensor, activation: Activation) -> Tensor: ...

    @abstractmethod
    def vector(self, weight: Weight) -> Tensor:
        """Returns a weight of one axis as a tensor that broadcasts over the tokens."""

    @abstractmethod
    def matmul(self, x: Tensor, weight: Weight) -> Tensor: ...

    @abstractmethod
    def rms_norm(self, x: Tensor, scale: Weight, eps: float) -> Tensor: ...

    @abstractmethod
    def layer_norm(self, x: Tensor, scale: Weight, bias: Weight, eps: float) -> Tensor: ...

    @abstractmethod
    def sum(self, a: Tensor, b: Tensor) -> Tensor: ...

    @abstractmethod
    def multiply(self, x: Tensor, factor: Tensor) -> Tensor: ...

    @abstractmethod
    def scale(self, x: Tensor, multiplier: float) -> Tensor: ...

    @abstractmethod
    def tanh(self, x: Tensor) -> Tensor: ...
