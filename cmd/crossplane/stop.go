package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"
)

// untilInterrupted is the context of a command that cleans up before it exits.
func untilInterrupted() (context.Context, context.CancelFunc) {
	// A reader that has gone, as under "| head" or after Ctrl-C under "| tee",
	// must not stop the cleanup.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	return signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
}

func withTimeoutFlag(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, timeout, fmt.Errorf("%w after %s; --timeout allows more", context.DeadlineExceeded, timeout))
}
