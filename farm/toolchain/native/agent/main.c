/* The parent. It moves no RPC bytes and runs no foreign code, so it can always end the child. */
#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "agent.h"

enum {
  LINE_SIZE = 128,
  FIRST_LIBRARY_ARGUMENT = 5,
  RESERVE_ARGUMENTS = 5,
  /* A farm replaces its waiting agent far more often, so this ends only those that lost their link. */
  STANDBY_SECONDS = 900,
  PREPARING_SECONDS = 3600,
  DYING_SECONDS = 2,
  DYING_POLL_US = 500,
};

static void say(const char* word, int number) {
  /* A failed write means a hang-up, which the next wait reports. */
  dprintf(STDOUT_FILENO, "farm-agent %s %d\n", word, number);
}

/* A byte at a time: what follows the last line is the child's. */
static Event read_line(char line[LINE_SIZE], double deadline) {
  for (size_t length = 0; length < LINE_SIZE; length++) {
    Event event = wait_event(deadline, STDIN_FILENO);
    if (event != EVENT_INPUT) return event;
    if (read(STDIN_FILENO, &line[length], 1) != 1) return EVENT_HANGUP;
    if (line[length] == '\n') {
      line[length] = '\0';
      return EVENT_INPUT;
    }
  }
  fail("the controller's command is too long");
}

static Event follow_commands(const Options* options, int control) {
  double deadline = now() + STANDBY_SECONDS;
  Event event = wait_event(deadline, control);
  char ready;
  if (event != EVENT_INPUT) return event;
  if (read(control, &ready, 1) != 1) return wait_event(deadline, -1);
  say("ready", getpriority(PRIO_PROCESS, 0));

  char line[LINE_SIZE];
  char owner[LINE_SIZE];
  double seconds;
  int reserved;
  while ((event = read_line(line, deadline)) == EVENT_INPUT) {
    if (strcmp(line, "peek") == 0) {
      deadline = now() + STANDBY_SECONDS;
      /* The controller then installs everything again. */
      if (access(options->scratch_parent, F_OK) != 0) fail("%s has been removed", options->scratch_parent);
      say("taken", turn_is_taken(options->lock_path));
    } else if (sscanf(line, "lock %s %lf %d", owner, &seconds, &reserved) == 3) {
      event = take_turn(options->lock_path, owner, now() + seconds, reserved);
      if (event != EVENT_NONE) break;
      deadline = now() + PREPARING_SECONDS;
      say("locked", 1);
    } else if (sscanf(line, "serve %lf", &seconds) == 1) {
      if (write(control, "", 1) != 1) return wait_event(deadline, -1);
      return wait_event(now() + seconds, -1);
    } else {
      fail("unknown command from the controller: %s", line);
    }
  }
  return event;
}

/* As a subreaper we inherit whatever a kernel forked, even if it left the process group. */
static void kill_orphans(void) {
  char path[PATH_MAX];
  snprintf(path, sizeof path, "/proc/self/task/%d/children", getpid());
  FILE* children = fopen(path, "re");
  if (children == NULL) return;
  pid_t orphan;
  while (fscanf(children, "%d", &orphan) == 1) kill(orphan, SIGKILL);
  fclose(children);
}

/* Returns the child's wait status. A process stuck in a driver cannot die, hence the limit. */
static int end_all(pid_t child) {
  int child_status = 0;
  kill(-child, SIGKILL);
  for (double limit = now() + DYING_SECONDS; now() < limit;) {
    int status;
    pid_t ended = waitpid(-1, &status, WNOHANG);
    if (ended < 0 && errno == ECHILD) break;
    if (ended == child) child_status = status;
    if (ended == 0) {
      kill_orphans();
      usleep(DYING_POLL_US);
    }
  }
  return child_status;
}

static void report(Event event, int status) {
  const char* how = "hangup";
  int number = 0;
  if (event == EVENT_DEADLINE) how = "deadline";
  if (event == EVENT_TERMINATED) how = "terminated";
  if (event == EVENT_CHILD) {
    how = WIFSIGNALED(status) ? "signal" : "exit";
    number = WIFSIGNALED(status) ? WTERMSIG(status) : WEXITSTATUS(status);
    if (WIFEXITED(status) && number == 0) how = "quit";
    if (WIFEXITED(status) && number == SERVED) number = 0;
  }
  dprintf(STDERR_FILENO, "\nfarm-agent ended %s %d\n", how, number);
}

/* For when the agent itself is killed, and so cannot kill the group. */
static void die_with_parent(void) { prctl(PR_SET_PDEATHSIG, SIGKILL); }

static void serve(const Options* options) {
  char scratch[PATH_MAX];
  snprintf(scratch, sizeof scratch, "%s/%d-%ld", options->scratch_parent, getpid(), (long)now());
  int control[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, control) != 0) {
    fail("socketpair: %s", strerror(errno));
  }
  watch_signals();
  /* Some emulators refuse this; the process group still covers ordinary children. */
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  pid_t child = fork();
  if (child < 0) fail("fork: %s", strerror(errno));
  /* On both sides, so that the group exists whichever runs first. */
  setpgid(child, child);
  if (child == 0) {
    die_with_parent();
    pthread_atfork(NULL, NULL, die_with_parent);
    restore_signals();
    close(control[0]);
    run_server(options, scratch, control[1]);
  }
  close(control[1]);
  Event event = follow_commands(options, control[0]);
  int status = end_all(child);
  remove_tree(scratch);
  end_turn();
  report(event, status);
}

int main(int count, char** arguments) {
  if (count == 2 && strcmp(arguments[1], "cpu") == 0) {
    describe_cpu();
    return 0;
  }
  if (count == RESERVE_ARGUMENTS && strcmp(arguments[1], "reserve") == 0) {
    watch_signals();
    reserve_machine(arguments[2], arguments[3], now() + atof(arguments[4]));
    return 0;
  }
  if (count <= FIRST_LIBRARY_ARGUMENT || strcmp(arguments[1], "serve") != 0) {
    fail("usage: farm-agent cpu | reserve LOCK OWNER SECONDS | serve LOCK SCRATCH CORES LIBRARY...");
  }
  Options options = {
      .lock_path = arguments[2],
      .scratch_parent = arguments[3],
      .cores = arguments[4],
      .libraries = arguments + FIRST_LIBRARY_ARGUMENT,
      .library_count = count - FIRST_LIBRARY_ARGUMENT,
  };
  serve(&options);
  return 0;
}
