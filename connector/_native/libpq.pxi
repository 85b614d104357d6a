# Takes rows from libpq's buffer without the three objects that psycopg makes for each.
# `_one_by_one` in postgres/copy_data.py is its specification.

ctypedef int (*GetCopyData)(void* connection, char** data, int without_waiting) noexcept
ctypedef void (*FreeMemory)(void* data) noexcept


def take_copy_data(size_t connection, size_t get, size_t free, list out not None, Py_ssize_t bytes_max):
    """The first three arguments are the addresses of a PGconn, of PQgetCopyData and of PQfreemem."""
    cdef char* data = NULL
    cdef Py_ssize_t total = 0
    cdef int size = 1
    while total < bytes_max and (size := (<GetCopyData>get)(<void*>connection, &data, 1)) > 0:
        try:
            out.append(PyBytes_FromStringAndSize(data, size))
        finally:
            (<FreeMemory>free)(data)
        total += size
    return total, size
