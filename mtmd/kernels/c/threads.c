/* Sharing tasks among threads, with no need for OpenMP in the compiler.
 *
 * Where PyTorch has loaded an OpenMP runtime, its threads are borrowed: a second pool would fight them for
 * the cores, and would miss OMP_PROC_BIND. Elsewhere each call starts its own, which a fork cannot strand.
 *
 * A team's leader waits for tasks to end, and never for threads to arrive. So one that has lost its core to
 * another program is missed only while it holds a task. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "kernels.h"

enum { STACK_BYTES = 1 << 21 }; /* the kernels keep rows on the stack, and musl's default is 128 kB */
enum { SPINS = 1000 };          /* before a waiting thread offers its core */

typedef struct {
    void (*lead)(const void *context);
    Task *task;
    const void *context;
    int threads;
    int64_t first; /* tasks are numbered on from one call to the next, so a late thread cannot take an old one */
    _Atomic int64_t end, taken, done;
    _Atomic int workers;
    _Atomic bool dismissed;
} Team;

static _Thread_local Team *led_team;

/* Runs shrink as the end nears, so that the threads finish together. Returns whether any task was left. */
static bool take_run(Team *team, int worker) {
    int64_t end = team->end, first = team->taken;
    if (first >= end) return false;
    int64_t count = parts_of(end - first, 2 * team->threads);
    if (atomic_compare_exchange_weak(&team->taken, &first, first + count)) {
        for (int64_t i = 0; i < count; i++) team->task(team->context, first - team->first + i, worker);
        team->done += count;
    }
    return true;
}

static void wait_a_moment(int64_t waits) {
    if (waits > SPINS) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static void work(void *shared) {
    Team *team = shared;
    int worker = team->workers++;
    if (!team->lead) {
        while (take_run(team, worker)) continue;
    } else if (worker == 0) {
        led_team = team;
        team->lead(team->context);
        led_team = NULL, team->dismissed = true;
    } else {
        for (int64_t waits = 0; !team->dismissed;)
            if (take_run(team, worker))
                waits = 0;
            else
                wait_a_moment(waits++);
    }
}

static void *start_working(void *team) {
    work(team);
    return NULL;
}

static void run_on_new_threads(Team *team) {
    pthread_t helpers[team->threads];
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    int started = 0; /* if some cannot start, the others do their share */
    while (started < team->threads - 1 && !pthread_create(&helpers[started], &attributes, start_working, team))
        started++;
    pthread_attr_destroy(&attributes);
    work(team);
    while (started) pthread_join(helpers[--started], NULL);
}

/* GCC's entry point, which LLVM's and Intel's runtimes have too. */
static void (*openmp_parallel)(void (*)(void *), void *, unsigned threads, unsigned flags);

static void find_openmp(void) { openmp_parallel = dlsym(RTLD_DEFAULT, "GOMP_parallel"); }

static void run_team(Team *team) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_openmp);
    if (team->threads == 1)
        work(team);
    else if (openmp_parallel)
        openmp_parallel(work, team, team->threads, 0);
    else
        run_on_new_threads(team);
}

void run_with_team(void (*lead)(const void *context), const void *context, int threads) {
    run_team(&(Team){.lead = lead, .context = context, .threads = threads});
}

void run_tasks(Task *task, const void *context, int64_t count, int threads) {
    Team *team = led_team;
    if (count == 1) return task(context, 0, 0);
    if (!team) return run_team(&(Team){.task = task, .context = context, .threads = threads, .end = count});
    team->task = task, team->context = context, team->first = team->end;
    team->end += count;
    while (take_run(team, 0)) continue;
    for (int64_t waits = 0; team->done < team->end;) wait_a_moment(waits++);
}
