// Tells whether some pages still hold the same bytes. The caller holds the GIL.
//
// The contents decide: each page has a digest. Write tracking only saves computing them again.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <random>
#include <tuple>
#include <vector>

#include "write_tracking.hpp"

namespace dn {

using Digest = unsigned __int128;

// The universal hash NH, on words of 64 bits. Its key is random, so any two different pages have
// the same digest with a probability of at most 2^-64.
inline Digest digest_of(uintptr_t page) {
    constexpr size_t words = page_bytes / sizeof(uint64_t);
    static const auto key = [] {
        std::array<uint64_t, words> drawn;
        std::random_device source("/dev/urandom");
        for (uint64_t &word : drawn) word = std::uniform_int_distribution<uint64_t>()(source);
        return drawn;
    }();
    const uint64_t *data = reinterpret_cast<const uint64_t *>(page);
    Digest sum = 0;
    for (size_t line = 0; line < words; line += 8) {
        __builtin_prefetch(data + line + words);  // the CPU does not prefetch across pages itself
#pragma GCC unroll 4
        for (size_t i = line; i < line + 8; i += 2)
            sum += Digest(data[i] + key[i]) * (data[i + 1] + key[i + 1]);
    }
    return sum;
}

class WatchedPages {
  public:
    static inline size_t bytes_hashed = 0;  // by all instances so far

    // All who watch the same pages share one instance.
    static std::shared_ptr<WatchedPages> at(uintptr_t start, uintptr_t end, bool may_track) {
        Key key{start, end, may_track};
        auto &known = instances()[key];
        auto watched = known.lock();
        if (!watched) known = watched = std::shared_ptr<WatchedPages>(new WatchedPages(key));
        return watched;
    }

    ~WatchedPages() {
        instances().erase(key);
        if (was_protected) WriteTracker::of_this_process().release(pages);
    }

    // A number that grows whenever the contents differ from those at the call before.
    uint64_t revision() {
        bool is_untouched = is_protected && scan();
        if (is_untouched && !record_was_erased) return changes;
        if (!is_untouched) is_protected = may_track && quiet_checks >= checks_at_rest && protect();
        record_was_erased = false;
        // This comes after the protection, so that no write can fall between the two.
        if (update_digests()) {
            changes++;
            quiet_checks = 0;
        } else {
            quiet_checks++;
        }
        return changes;
    }

  private:
    using Key = std::tuple<uintptr_t, uintptr_t, bool>;

    // A write to a protected page faults, which costs several times as much as hashing the page.
    // So pages are protected only once this many checks in a row have found no change.
    static constexpr uint64_t checks_at_rest = 3;
    // Protecting pages splits their mapping in three, and Linux allows a process 65,530 mappings.
    static constexpr size_t max_tracked = 8192;

    const Key key;
    const Pages pages;
    bool may_track;
    bool is_protected = false, was_protected = false, record_was_erased = false;
    bool maps_a_file = false;
    long faults_at_last_scan = -1;
    uint64_t changes = 0, quiet_checks = 0;
    std::vector<Digest> digests;

    explicit WatchedPages(Key key)
        : key(key),
          pages{std::get<0>(key), std::get<1>(key)},
          may_track(std::get<2>(key) && instances().size() <= max_tracked),
          digests(pages.bytes() / page_bytes) {}

    // It is never destroyed, since Python may drop an instance late in the process's exit.
    static std::map<Key, std::weak_ptr<WatchedPages>> &instances() {
        static auto *all = new std::map<Key, std::weak_ptr<WatchedPages>>;
        return *all;
    }

    // When a copy of a file's page is discarded, the next read maps the file's own page, and that
    // inherits the protection. The read is a page fault, so the slow scan waits for one.
    bool scan() {
        long faults = maps_a_file ? page_faults() : faults_at_last_scan;
        bool and_not_file = faults != faults_at_last_scan;
        faults_at_last_scan = faults;
        return WriteTracker::of_this_process().is_untouched(pages, and_not_file);
    }

    bool protect() {
        Backing backing = WriteTracker::of_this_process().protect(pages);
        was_protected = true;
        may_track = backing != Backing::untrackable;
        // Linux keeps one record for each page, so those who watch some of these must hash again.
        for (auto &[_, instance] : instances()) {
            auto other = instance.lock();
            if (!other || !other->pages.overlaps(pages)) continue;
            other->record_was_erased = true;
            other->maps_a_file |= backing == Backing::private_file;
            other->is_protected &= may_track;
        }
        return may_track;
    }

    // Whether any has changed.
    bool update_digests() {
        bool has_changed = false;
        for (size_t i = 0; i < digests.size(); i++) {
            Digest digest = digest_of(pages.start + i * page_bytes);
            has_changed |= digest != digests[i];
            digests[i] = digest;
        }
        bytes_hashed += pages.bytes();
        return has_changed;
    }
};

}  // namespace dn
