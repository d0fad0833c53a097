"""Optional parts of a model that do not depend on its family."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, Self

if TYPE_CHECKING:
    from switchid.model.base import Model


class ModelComponent(ABC):
    """An immutable object that `Model.attach_component` adds to a model, and that is saved with it.

    `switchid.loading.COMPONENT_TYPES` lists the subclasses that a model file may contain.
    """

    # The component's key under "components" in a model file.
    name: ClassVar[str]

    @abstractmethod
    def to_fields(self) -> dict[str, Any]:
        """Return the values to save: JSON values, arrays or tensors, all finite."""

    @classmethod
    @abstractmethod
    def from_fields(cls, fields: dict[str, Any], model: Model) -> Self:
        """Validate the saved `fields` against `model`, and raise `InputError` if invalid."""
