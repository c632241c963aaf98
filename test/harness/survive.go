package harness

import (
	"context"

	fnv1 "github.com/crossplane/function-sdk-go/proto/v1"
	"google.golang.org/grpc"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// This file serves tests that stop and start the servers they work with.

// TryGet returns an object, or nil if there is none. Unlike Get, it may be
// called while the API server is down, and from any goroutine.
func (k Kind) TryGet(name string) (Object, error) {
	u, err := k.client().Get(k.ctx(), name, metav1.GetOptions{})
	if err != nil {
		return nil, gone(err)
	}
	return u.Object, nil
}

// Start runs a core that has ended again, and returns once it is ready.
func (c *Core) Start(ctx context.Context, flags ...string) error { return c.start(ctx, flags...) }

// Exited describes how the process ended, or returns nil while it runs.
func (c *Core) Exited() error {
	if c.running() {
		return nil
	}
	return c.process.Exited()
}

// Server returns a server of the function that has no listener yet, and no TLS
// unless an option gives it.
func (f *Function) Server(options ...grpc.ServerOption) *grpc.Server {
	s := grpc.NewServer(options...)
	fnv1.RegisterFunctionRunnerServiceServer(s, v1Server{f: f})
	return s
}

// CollectNewKinds restarts Kubernetes' garbage collector, so that it knows of
// every kind that is served now.
func (e *Env) CollectNewKinds() {
	e.T.Helper()
	e.mustBeAlone()
	e.Must(e.suite.plane.RestartControllerManager(e.T.Context()))
}
