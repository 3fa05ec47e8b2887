/* A container's CPU quota, from Linux's control groups of either version. */
#pragma once
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { NO_QUOTA = INT_MAX };

/* Returns how many of its first two words are numbers. */
static int read_numbers(const char *folder, const char *name, long long numbers[2]) {
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/%s", folder, name) >= (int)sizeof path) return 0;
    FILE *file = fopen(path, "re");
    if (!file) return 0;
    const int count = fscanf(file, "%lld %lld", numbers, numbers + 1);
    fclose(file);
    return count;
}

/* In whole CPUs. It is rounded down, since a thread that is throttled in the middle of a task holds up the others. */
static int quota_of_group(const char *folder) {
    long long quota[2], period[2];
    if (read_numbers(folder, "cpu.max", quota) == 2) period[0] = quota[1];
    else if (read_numbers(folder, "cpu.cfs_quota_us", quota) < 1 ||
             read_numbers(folder, "cpu.cfs_period_us", period) < 1)
        return NO_QUOTA;
    if (quota[0] <= 0 || period[0] <= 0 || quota[0] / period[0] >= NO_QUOTA) return NO_QUOTA;
    return quota[0] < period[0] ? 1 : quota[0] / period[0];
}

/* The least from the group up to the mount. A container may see its own group as the mount, under the host's name. */
static int quota_along(const char *root, const char *controllers, const char *group) {
    char folder[PATH_MAX];
    const int mount_length = snprintf(folder, sizeof folder, "%s/sys/fs/cgroup/%s", root, controllers);
    if (mount_length + strlen(group) >= sizeof folder) return NO_QUOTA;
    strcat(folder, group);
    for (int least = NO_QUOTA;;) {
        const int quota = quota_of_group(folder);
        if (quota < least) least = quota;
        char *last = strrchr(folder + mount_length, '/');
        if (!last) return least;
        *last = 0;
    }
}

static bool lists_cpu(const char *controllers) {
    for (const char *at = controllers; (at = strstr(at, "cpu")); at++)
        if ((at == controllers || at[-1] == ',') && (at[3] == ',' || !at[3])) return true;
    return false;
}

/* `root` is the folder that holds proc and sys, which is "" on a real system. */
static int cpu_quota(const char *root) {
    char line[PATH_MAX];
    snprintf(line, sizeof line, "%s/proc/self/cgroup", root);
    FILE *groups = fopen(line, "re");
    if (!groups) return NO_QUOTA;
    int least = NO_QUOTA;
    while (fgets(line, sizeof line, groups)) { /* number:controllers:group, with no controllers in version 2 */
        line[strcspn(line, "\n")] = 0;
        char *controllers = strchr(line, ':'), *group = controllers ? strchr(++controllers, ':') : NULL;
        if (!group) continue;
        *group++ = 0;
        const int quota = !*controllers || lists_cpu(controllers) ? quota_along(root, controllers, group) : NO_QUOTA;
        if (quota < least) least = quota;
    }
    fclose(groups);
    return least;
}
