/* Room on a disk, for what a server writes at its clients' asking. */
#pragma once

#include <math.h>
#include <sys/statvfs.h>

/* How many more bytes the disk of this open file can spare. Other programs are left 1 GiB, or a
 * twentieth of the disk if that is less. Negative if they have less; infinite if it is not known.
 */
static inline double free_space_to_spare(int file) {
    struct statvfs disk;
    if (fstatvfs(file, &disk) != 0 || disk.f_blocks == 0) return INFINITY;
    double unit = (double)disk.f_frsize;
    return unit * (double)disk.f_bavail - fmin(unit * (double)disk.f_blocks / 20, 1 << 30);
}
