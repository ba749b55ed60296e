/* Everything that can end a wait: input, the child's exit, a deadline, a hang-up, a signal. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "agent.h"

enum { LONGEST_POLL_MS = 60000 };

static const int kWatched[] = {SIGCHLD, SIGTERM, SIGHUP, SIGINT, SIGALRM, SIGPIPE};
static volatile sig_atomic_t child_ended;
static volatile sig_atomic_t terminated;
static int wake_up[2];

void fail(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vfprintf(stderr, format, arguments);
  va_end(arguments);
  fputc('\n', stderr);
  _exit(1);
}

/* TVM's RPC passes on an error's message but not its kind, so the controller is told beside it. */
void note_out_of_memory(void) { fputs("\nfarm-agent lacks memory\n", stderr); }

double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static void on_signal(int number) {
  if (number == SIGALRM || number == SIGPIPE) return;
  int saved = errno;
  if (number == SIGCHLD) {
    child_ended = 1;
  } else {
    terminated = 1;
  }
  /* A full pipe wakes the poll just as well. */
  (void)!write(wake_up[1], "", 1);
  errno = saved;
}

static void handle_signals(void (*handler)(int)) {
  /* No SA_RESTART: a signal must interrupt a blocked flock. */
  struct sigaction action = {.sa_handler = handler, .sa_flags = SA_NOCLDSTOP};
  for (size_t i = 0; i < sizeof kWatched / sizeof *kWatched; i++) {
    if (sigaction(kWatched[i], &action, NULL) != 0) fail("sigaction: %s", strerror(errno));
  }
  /* Ray starts its workers with signals blocked, and a local agent inherits that. */
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, NULL);
}

void watch_signals(void) {
  if (pipe2(wake_up, O_CLOEXEC | O_NONBLOCK) != 0) fail("pipe: %s", strerror(errno));
  handle_signals(on_signal);
}

void restore_signals(void) {
  handle_signals(SIG_DFL);
  close(wake_up[0]);
  close(wake_up[1]);
}

static Event poll_once(double deadline, int input, int milliseconds) {
  /* With stdin's pipe full, sshd cannot pass on an end of file, but it still closes stdout. */
  struct pollfd watched[] = {
      {.fd = STDIN_FILENO, .events = POLLRDHUP},
      {.fd = STDOUT_FILENO},
      {.fd = input, .events = POLLIN},
      {.fd = wake_up[0], .events = POLLIN},
  };
  if (poll(watched, sizeof watched / sizeof *watched, milliseconds) < 0 && errno != EINTR) {
    fail("poll: %s", strerror(errno));
  }
  if (child_ended) return EVENT_CHILD;
  if (terminated) return EVENT_TERMINATED;
  if (watched[0].revents || watched[1].revents) return EVENT_HANGUP;
  if (watched[2].revents) return EVENT_INPUT;
  return now() >= deadline ? EVENT_DEADLINE : EVENT_NONE;
}

Event check_event(double deadline) { return poll_once(deadline, -1, 0); }

/* `input` is a descriptor to await, or -1. */
Event wait_event(double deadline, int input) {
  Event event = EVENT_NONE;
  while (event == EVENT_NONE) {
    double left = (deadline - now()) * 1e3 + 1;
    if (left < 0) left = 0;
    event = poll_once(deadline, input, left > LONGEST_POLL_MS ? LONGEST_POLL_MS : (int)left);
  }
  return event;
}
