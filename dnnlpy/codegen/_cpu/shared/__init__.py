"""What the CPU's generators share: jobs, the microkernel, packing and staging."""
