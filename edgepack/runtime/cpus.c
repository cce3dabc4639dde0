#include "cpus.h"

#include <stdio.h>

#ifdef __x86_64__
#include <cpuid.h>
#else
#include <sys/auxv.h>
#endif

/* By part id, because the numbering of a board's clusters differs between kernels. */
static void read_cpus_of_part(int part, cpu_set_t *found) {
    CPU_ZERO(found);
    FILE *file = fopen("/proc/cpuinfo", "re");
    if (!file) return;
    /* Old kernels list every processor first, and then one part for all of them. */
    cpu_set_t pending;
    CPU_ZERO(&pending);
    char line[1024];
    unsigned value;
    while (fgets(line, sizeof line, file)) {
        if (sscanf(line, "processor : %u", &value) == 1 && value < CPU_SETSIZE) {
            CPU_SET(value, &pending);
        } else if (sscanf(line, "CPU part : %x", &value) == 1) {
            if (value == (unsigned)part) CPU_OR(found, found, &pending);
            CPU_ZERO(&pending);
        }
    }
    fclose(file);
}

bool ep_find_cluster(int part, cpu_set_t *cluster) {
    CPU_ZERO(cluster);
    if (sched_getaffinity(0, sizeof *cluster, cluster) != 0 || part == 0) return false;
    cpu_set_t found;
    read_cpus_of_part(part, &found);
    CPU_AND(&found, &found, cluster);
    if (CPU_COUNT(&found) == 0) return false;
    *cluster = found;
    return true;
}

static unsigned long feature_word(int word) {
#ifdef __x86_64__
    unsigned leaf = word == EP_EXTENDED_ECX ? 0x80000001 : word == EP_LEAF1_ECX || word == EP_XCR0 ? 1 : 7;
    unsigned a, b, c, d;
    if (!__get_cpuid_count(leaf, 0, &a, &b, &c, &d)) return 0;
    if (word != EP_XCR0) return word == EP_LEAF7_EBX ? b : c;
    if (!(c & bit_OSXSAVE)) return 0;
    __asm__ volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    return a;
#else
    return getauxval(word == EP_HWCAP ? AT_HWCAP : AT_HWCAP2);
#endif
}

const char *ep_cpu_error(const ep_model *model) {
    for (int32_t i = 0; i < model->feature_count; i++) {
        const ep_feature *feature = &model->features[i];
        if (feature_word(feature->word) >> feature->bit & 1) continue;
        /* The very core that it was built for may have features that an old kernel does not know. */
        cpu_set_t cluster;
        return ep_find_cluster(model->cpu_part, &cluster) ? NULL : feature->error;
    }
    return NULL;
}
