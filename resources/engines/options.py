"""The options of each engine. They are tables in `atlas.toml`, and the fields of the engines' Dagster resources."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

EngineName = Literal["local", "modal", "dask"]


class Options(BaseModel):
    """The base class of every group of settings."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, strict=True, defer_build=True)


class ModalOptions(Options):
    """The table `[modal]`."""

    cpu: float = Field(default=4, ge=0.125, description="CPU cores per container.")
    memory_gb: float = Field(default=8, ge=0.5, description="Memory per container; keep it above `compute.memory_gb`.")
    gpu: str | None = Field(default=None, description='A Modal GPU type such as "L4". Requires device="cuda".')
    timeout: int = Field(default=1800, ge=10, le=86_400, description="Seconds per shard.")
    retries: int = Field(default=2, ge=0, le=10, description="Retries per failed shard.")
    max_containers: int = Field(default=8, ge=1, description="The maximum number of concurrent containers.")


class DaskOptions(Options):
    """The table `[dask]`."""

    scheduler: str | None = Field(default=None, description="A scheduler's address. By default, a local cluster.")
    workers: int = Field(default=1, ge=1, description="Worker processes of the local cluster.")
