import os


def global_mpi_rank():
    return int(os.environ.get("OMPI_COMM_WORLD_RANK", 0))


def global_mpi_size():
    return int(os.environ.get("OMPI_COMM_WORLD_SIZE", 1))
