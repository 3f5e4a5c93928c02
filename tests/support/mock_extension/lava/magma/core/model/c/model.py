from lava.magma.core.model.model import AbstractProcessModel


class CLoihiProcessModel(AbstractProcessModel):
    """The base of the models that run on the chip's embedded processors."""
