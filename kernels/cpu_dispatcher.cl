/* The one kernel that a program of several launches is on the CPU: see cython/dispatcher.hpp.
   It follows cpu.cl, which allows pointers to functions. */

typedef struct {
    ulong function;
    ulong run;
} dispatcher_scalars;

__attribute__((reqd_work_group_size(1, 1, 1)))
kernel void dispatcher(const dispatcher_scalars p) {
    ((void (*)(ulong, long))p.function)(p.run, get_group_id(0));
}
