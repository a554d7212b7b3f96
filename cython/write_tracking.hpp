// Lets Linux record which pages of this process are written.
//
// Under userfaultfd's asynchronous write protection, the first write to a page clears a bit in its
// page table entry and then goes ahead. The PAGEMAP_SCAN ioctl reads those bits. Both came with
// Linux 6.7, and need no privilege. See userfaultfd.rst and pagemap.rst in the kernel's
// Documentation/admin-guide/mm. The caller holds the GIL.
#pragma once

#include <dirent.h>
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <pthread.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <fstream>
#include <string>

namespace dn {

constexpr size_t page_bytes = 4096;

// The whole pages from `start` up to `end`.
struct Pages {
    uintptr_t start, end;

    size_t bytes() const { return end - start; }
    bool overlaps(Pages other) const { return start < other.end && other.start < end; }
};

// What the system's headers may be too old to define.
namespace uapi {
constexpr int user_mode_only = 1;
constexpr uint64_t feature_wp_unpopulated = 1 << 13, feature_wp_async = 1 << 15;
constexpr uint64_t page_is_wpallowed = 1, page_is_written = 2, page_is_file = 4, page_is_present = 8;
constexpr int madv_populate_write = 23;

struct WriteProtect {
    uint64_t start, length, mode;
};
struct PageRegion {
    uint64_t start, end, categories;
};
struct Scan {
    uint64_t size, flags, start, end, walk_end, vec, vec_len, max_pages;
    uint64_t category_inverted, category_mask, category_anyof_mask, return_mask;
};
constexpr unsigned long write_protect = _IOWR(UFFDIO, 0x06, WriteProtect);
constexpr unsigned long pagemap_scan = _IOWR('f', 16, Scan);
}  // namespace uapi

enum class Backing { anonymous, private_file, untrackable };

// Shared memory is untrackable, because writes through its other mappings pass our page tables by.
inline Backing backing_of(Pages pages) {
    std::ifstream maps("/proc/self/maps");
    Backing backing = Backing::anonymous;
    for (std::string line; std::getline(maps, line);) {
        Pages mapped;
        char rights[5];
        unsigned long inode;
        const char *format = "%lx-%lx %4s %*x %*s %lu";
        if (std::sscanf(line.c_str(), format, &mapped.start, &mapped.end, rights, &inode) != 4) break;
        if (!mapped.overlaps(pages)) continue;
        if (rights[3] != 'p') break;
        if (inode) backing = Backing::private_file;
        if (mapped.end >= pages.end) return backing;
    }
    return Backing::untrackable;
}

// Linux may leave the buffers of a privileged process's rings out of its count of pinned pages.
inline bool has_ring_with_buffers() {
    DIR *descriptors = opendir("/proc/self/fd");
    if (!descriptors) return true;
    unsigned long buffers = 0;
    for (dirent *entry; !buffers && (entry = readdir(descriptors));) {
        char target[32] = {};
        if (readlinkat(dirfd(descriptors), entry->d_name, target, sizeof target - 1) < 0) continue;
        if (std::string(target) != "anon_inode:[io_uring]") continue;
        buffers = 1;  // a ring that is busy does not tell
        std::ifstream facts(std::string("/proc/self/fdinfo/") + entry->d_name);
        for (std::string line; std::getline(facts, line);)
            if (std::sscanf(line.c_str(), "UserBufs: %lu", &buffers) == 1) break;
    }
    closedir(descriptors);
    return buffers != 0;
}

// io_uring and RDMA write to pinned pages without the page tables. Linux only tells how many such
// pages there are. Pinning a page that is already protected counts as a write to it.
inline bool has_pinned_pages() {
    std::ifstream status("/proc/self/status");
    unsigned long kilobytes = 1;
    for (std::string line; std::getline(status, line);)
        if (std::sscanf(line.c_str(), "VmPin: %lu", &kilobytes) == 1) break;
    return kilobytes != 0 || has_ring_with_buffers();
}

// The page faults of all threads so far.
inline long page_faults() {
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_minflt + usage.ru_majflt;
}

class WriteTracker {
  public:
    static WriteTracker &of_this_process() {
        static WriteTracker tracker;
        return tracker;
    }

    // Starts a new record of writes to the pages, and erases the old one, even if it then fails.
    Backing protect(Pages pages) {
        if (!is_open()) return Backing::untrackable;
        Backing backing = backing_of(pages);
        if (backing == Backing::untrackable) return backing;
        uffdio_register registration{{pages.start, pages.bytes()}, UFFDIO_REGISTER_MODE_WP, 0};
        uapi::WriteProtect protection{pages.start, pages.bytes(), 1};
        bool is_tracked = ioctl(faults, UFFDIO_REGISTER, &registration) == 0 &&
                          (backing == Backing::anonymous || copy_from_file(pages)) &&
                          ioctl(faults, uapi::write_protect, &protection) == 0 &&
                          !has_pinned_pages();
        return is_tracked ? backing : Backing::untrackable;
    }

    // Ends the record, so that writes no longer fault and Linux can join the mappings again.
    void release(Pages pages) {
        uffdio_range range{pages.start, pages.bytes()};
        if (faults >= 0) ioctl(faults, UFFDIO_UNREGISTER, &range);
    }

    // Whether every page is still in place and unwritten. A page that was discarded is absent, and
    // a new mapping at the same address is not registered. With `and_not_file`, a page must also
    // not have gone back to its file, which takes six times as long to check.
    bool is_untouched(Pages pages, bool and_not_file) {
        uapi::PageRegion found;
        uapi::Scan scan{};
        scan.size = sizeof scan;
        scan.start = pages.start;
        scan.end = pages.end;
        scan.vec = reinterpret_cast<uintptr_t>(&found);
        scan.vec_len = scan.max_pages = 1;
        scan.category_inverted = uapi::page_is_wpallowed | uapi::page_is_present;
        scan.category_anyof_mask = scan.category_inverted | uapi::page_is_written;
        if (and_not_file) scan.category_anyof_mask |= uapi::page_is_file;
        return pagemap >= 0 && ioctl(pagemap, uapi::pagemap_scan, &scan) == 0;
    }

  private:
    int faults = -1, pagemap = -1;
    bool has_tried = false;

    // A forked child inherits descriptors that stand for its parent's memory.
    WriteTracker() {
        pthread_atfork(nullptr, nullptr, [] {
            of_this_process().close_descriptors();
            of_this_process().has_tried = false;
        });
    }

    bool is_open() {
        if (!has_tried) {
            has_tried = true;
            faults = syscall(SYS_userfaultfd, O_CLOEXEC | uapi::user_mode_only);
            pagemap = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
            uffdio_api api{UFFD_API, uapi::feature_wp_async | uapi::feature_wp_unpopulated, 0};
            if (faults < 0 || pagemap < 0 || ioctl(faults, UFFDIO_API, &api)) close_descriptors();
        }
        return faults >= 0;
    }

    void close_descriptors() {
        if (faults >= 0) close(faults);
        if (pagemap >= 0) close(pagemap);
        faults = pagemap = -1;
    }

    // A page of a private mapping shows later changes to the file, until the page is first written.
    // This gives the process its own copy, as that write would.
    static bool copy_from_file(Pages pages) {
        void *start = reinterpret_cast<void *>(pages.start);
        return madvise(start, pages.bytes(), uapi::madv_populate_write) == 0;
    }
};

}  // namespace dn
