/* One flock per machine. A waiter first takes a second lock, the gate, so that a stream of
 * compilers (which share the lock) or one busy farm cannot starve it. farm/core/system/locks.py is the
 * compilers' side. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <unistd.h>

#include "agent.h"

enum { FOR_EVERYONE = 0666, CHECK_EVERY_US = 100000, UNUSED_SECONDS = 10, TEXT_SIZE = 128 };

static int held = -1;

static int open_lock(const char* path) {
  /* In a sticky folder Linux refuses O_CREAT on another user's file, so creating comes second. */
  const int flags = O_RDWR | O_CLOEXEC | O_NOFOLLOW;
  int file = open(path, flags);
  if (file < 0 && errno == ENOENT) {
    mode_t mask = umask(0);
    file = open(path, flags | O_CREAT | O_EXCL, FOR_EVERYONE);
    umask(mask);
    if (file < 0 && errno == EEXIST) file = open(path, flags);
  }
  if (file < 0) fail("cannot open the lock %s: %s", path, strerror(errno));
  return file;
}

bool turn_is_taken(const char* lock_path) {
  int file = open_lock(lock_path);
  bool taken = flock(file, LOCK_SH | LOCK_NB) != 0;
  close(file);
  return taken;
}

static void read_text(const char* path, char text[TEXT_SIZE]) {
  memset(text, 0, TEXT_SIZE);
  int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0) return;
  if (read(file, text, TEXT_SIZE - 1) < 0) text[0] = '\0';
  close(file);
}

/* Anyone can write to the lock file, so its word alone is no reason to signal a process. */
static bool is_agent(pid_t process) {
  char path[TEXT_SIZE];
  char ours[TEXT_SIZE];
  char theirs[TEXT_SIZE];
  snprintf(path, sizeof path, "/proc/%d/comm", process);
  read_text(path, theirs);
  read_text("/proc/self/comm", ours);
  return strcmp(ours, theirs) == 0;
}

/* An owner holds one lease at a time, so a holder with our owner's name lost its link. */
static void end_abandoned_holder(const char* lock_path, const char* owner) {
  char text[TEXT_SIZE];
  char holder[TEXT_SIZE];
  pid_t process;
  read_text(lock_path, text);
  if (sscanf(text, "%d %s", &process, holder) != 2 || strcmp(holder, owner) != 0) return;
  if (process <= 1 || !is_agent(process) || !turn_is_taken(lock_path)) return;
  kill(process, SIGTERM);
  kill(process, SIGCONT);
}

static void interrupt_every(long microseconds) {
  struct itimerval timer = {.it_interval.tv_usec = microseconds, .it_value.tv_usec = microseconds};
  if (setitimer(ITIMER_REAL, &timer, NULL) != 0) fail("setitimer: %s", strerror(errno));
}

static Event await_lock(int file, const char* lock_path, const char* owner, double deadline) {
  while (flock(file, LOCK_EX) != 0) {
    if (errno != EINTR) fail("cannot lock %s: %s", lock_path, strerror(errno));
    Event event = check_event(deadline);
    if (event != EVENT_NONE) return event;
    end_abandoned_holder(lock_path, owner);
  }
  return EVENT_NONE;
}

static int open_gate(const char* lock_path) {
  char gate_path[PATH_MAX];
  snprintf(gate_path, sizeof gate_path, "%s.gate", lock_path);
  return open_lock(gate_path);
}

/* Holds the gate, so that only `reserved` leases get the lock. Should the link be lost, it lets go once
 * the machine has stood unused for a while. */
void reserve_machine(const char* lock_path, const char* owner, double deadline) {
  interrupt_every(CHECK_EVERY_US);
  if (await_lock(open_gate(lock_path), lock_path, owner, deadline) != EVENT_NONE) return;
  interrupt_every(0);
  dprintf(STDOUT_FILENO, "farm-agent reserved 1\n");
  int unused_seconds = 0;
  while (unused_seconds < UNUSED_SECONDS && wait_event(now() + 1, -1) == EVENT_DEADLINE) {
    int lock = open_lock(lock_path);
    unused_seconds = flock(lock, LOCK_EX | LOCK_NB) == 0 ? unused_seconds + 1 : 0;
    close(lock);
  }
}

Event take_turn(const char* lock_path, const char* owner, double deadline, bool reserved) {
  int gate = open_gate(lock_path);
  int lock = open_lock(lock_path);
  interrupt_every(CHECK_EVERY_US);
  Event event = reserved ? EVENT_NONE : await_lock(gate, lock_path, owner, deadline);
  if (event == EVENT_NONE) event = await_lock(lock, lock_path, owner, deadline);
  interrupt_every(0);
  close(gate);
  if (event != EVENT_NONE) {
    close(lock);
    return event;
  }
  held = lock;
  /* On a full disk the lock still works; an abandoned holder then lasts until its deadline. */
  dprintf(held, "%d %s\n", getpid(), owner);
  return EVENT_NONE;
}

void end_turn(void) {
  if (held < 0) return;
  (void)!ftruncate(held, 0);
  close(held);
  held = -1;
}
