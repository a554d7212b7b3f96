"""The script of a builder: a process that compiles OpenCL C for its parent. See `builders.py`.

Its argument is the CPU runtime's library, and its standard input is a socket to the parent. It
imports only the standard library, so that it starts quickly.
"""

import ctypes
import socket
import sys
from ctypes import byref, c_char_p, c_size_t, c_uint64, c_void_p

# If the parent was killed, a process that it had forked may still keep the socket open.
_SECONDS_UNTIL_FORGOTTEN = 60
_DEVICE_TYPE_CPU = c_uint64(2)
_DEVICE_NAME, _DRIVER_VERSION = 0x102B, 0x102D
_PROGRAM_BINARY_SIZES, _PROGRAM_BINARIES = 0x1165, 0x1166


def send(peer: socket.socket, message: bytes) -> None:
    peer.sendall(len(message).to_bytes(8) + message, socket.MSG_NOSIGNAL)


def receive(peer: socket.socket) -> bytes:
    return _exactly(peer, int.from_bytes(_exactly(peer, 8)))


def _exactly(peer: socket.socket, size: int) -> bytes:
    received = b""
    while len(received) < size:
        if not (part := peer.recv(size - len(received))):
            raise ConnectionError("the other process has ended")
        received += part
    return received


class _Compiler:
    def __init__(self, library: str) -> None:
        self._cl = cl = ctypes.CDLL(library)
        cl.clCreateContext.restype = cl.clCreateProgramWithSource.restype = c_void_p
        platform, self._device = c_void_p(), c_void_p()
        _check(cl.clGetPlatformIDs(1, byref(platform), None))
        _check(cl.clGetDeviceIDs(platform, _DEVICE_TYPE_CPU, 1, byref(self._device), None))
        self._context = c_void_p(cl.clCreateContext(None, 1, byref(self._device), None, None, None))

    def fact(self, parameter: int) -> bytes:
        text = ctypes.create_string_buffer(1024)
        _check(self._cl.clGetDeviceInfo(self._device, parameter, c_size_t(len(text)), text, None))
        return text.value.strip()

    def binary(self, source: bytes, options: bytes) -> bytes:
        """Empty if the source does not compile."""
        cl = self._cl
        text = c_char_p(source)
        program = c_void_p(cl.clCreateProgramWithSource(self._context, 1, byref(text), None, None))
        try:
            if cl.clBuildProgram(program, 1, byref(self._device), options, None, None):
                return b""
            size, word = c_size_t(), c_size_t(8)
            _check(cl.clGetProgramInfo(program, _PROGRAM_BINARY_SIZES, word, byref(size), None))
            binary = ctypes.create_string_buffer(size.value)
            place = c_void_p(ctypes.addressof(binary))
            _check(cl.clGetProgramInfo(program, _PROGRAM_BINARIES, word, byref(place), None))
            return binary.raw
        finally:
            cl.clReleaseProgram(program)


def _check(status: int) -> None:
    if status:
        raise RuntimeError(f"OpenCL gave error {status}")


def _serve(library: str) -> None:
    """Says which device it has, and then answers each pair of options and source with a binary."""
    parent = socket.socket(fileno=0)
    parent.settimeout(_SECONDS_UNTIL_FORGOTTEN)
    compiler = _Compiler(library)
    compiler.binary(b"kernel void first() {}", b"")  # the first build sets the compiler up
    send(parent, b"\n".join(map(compiler.fact, (_DEVICE_NAME, _DRIVER_VERSION))))
    while True:
        options = receive(parent)
        send(parent, compiler.binary(receive(parent), options))


if __name__ == "__main__":
    _serve(sys.argv[1])
