package e2e

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	inspectorv1 "github.com/crossplane/crossplane-runtime/v2/apis/pipelineinspector/proto/v1alpha1"
	"google.golang.org/grpc"

	h "github.com/stillplane/stillplane/test/harness"
)

// A sidecar is a pipeline inspector that keeps what it is sent.
type sidecar struct {
	inspectorv1.UnimplementedPipelineInspectorServiceServer
	hung atomic.Bool

	mu   sync.Mutex
	seen []sighting
}

type sighting struct {
	meta    *inspectorv1.StepMeta
	request bool
	payload h.Object
	failure string
}

func (s *sidecar) keep(ctx context.Context, seen sighting, payload []byte) error {
	if s.hung.Load() {
		<-ctx.Done()
		return ctx.Err()
	}
	_ = json.Unmarshal(payload, &seen.payload) // A failed step has none.
	s.mu.Lock()
	defer s.mu.Unlock()
	s.seen = append(s.seen, seen)
	return nil
}

func (s *sidecar) EmitRequest(ctx context.Context, r *inspectorv1.EmitRequestRequest) (*inspectorv1.EmitRequestResponse, error) {
	return &inspectorv1.EmitRequestResponse{}, s.keep(ctx, sighting{meta: r.GetMeta(), request: true}, r.GetRequest())
}

func (s *sidecar) EmitResponse(ctx context.Context, r *inspectorv1.EmitResponseRequest) (*inspectorv1.EmitResponseResponse, error) {
	return &inspectorv1.EmitResponseResponse{}, s.keep(ctx, sighting{meta: r.GetMeta(), failure: r.GetError()}, r.GetResponse())
}

// await returns all that has been seen of an XR or an Operation, once that is n messages.
func (s *sidecar) await(e *h.Env, name string, n int) (seen []sighting) {
	e.T.Helper()
	e.Eventually(func() error {
		s.mu.Lock()
		defer s.mu.Unlock()
		seen = slices.DeleteFunc(slices.Clone(s.seen), func(s sighting) bool {
			return s.meta.GetCompositionMeta().GetCompositeResourceName()+s.meta.GetOperationMeta().GetOperationName() != name
		})
		return same("messages about "+name, min(len(seen), n), n)
	})
	return seen
}

func TestPipelineInspector(t *testing.T) {
	const password, failures = "correct-horse-battery", "function_run_function_pipeline_inspector_errors_total"
	w := alone(t)
	dir, err := os.MkdirTemp("", "sidecar") //nolint:usetesting // A socket's path must be short.
	w.Must(err)
	t.Cleanup(func() { w.Must(os.RemoveAll(dir)) })
	socket, s := filepath.Join(dir, "socket"), &sidecar{}
	l, err := new(net.ListenConfig).Listen(t.Context(), "unix", socket)
	w.Must(err)
	server := grpc.NewServer()
	inspectorv1.RegisterPipelineInspectorServiceServer(server, s)
	go func() { _ = server.Serve(l) }() // Returns when stopped.
	t.Cleanup(server.Stop)
	w.RestartCore("--enable-operations", "--enable-pipeline-inspector", "--pipeline-inspector-socket="+socket)

	w.Secrets().Create("login", "stringData: {key: %s}", password)
	first := w.Function("first", func(c *h.Call) {
		c.Require("r", w.Secrets().ByName("login"))
		c.Put("s", w.Secrets(), "stringData: {key: %s}", c.Req.GetCredentials()["login"].GetCredentialData().GetData()["key"])
		if c.XR.Name() == "broken" {
			c.Err = errors.New("out of order")
		}
	})
	credentials := "credentials: [{name: login, source: Secret, secretRef: {namespace: " + w.ID + ", name: login}}]"
	composition := w.Composition("main", w.xrs, first.Step("secrets", credentials), w.Function("second", w.one).Step("widget"))
	xr := w.start("app", "spec: {value: old}")
	encoded := base64.StdEncoding.EncodeToString([]byte(password))
	w.Secrets().Expect("app-s", h.Has("data.key", encoded))

	seen := s.await(w.Env, "app", 8)
	for i, got := range seen[:8] {
		m, step := got.meta, i/2%2
		w.Must(same("a message", []any{got.request, m.GetStepIndex(), m.GetStepName()}, []any{i%2 == 0, step, []string{"secrets", "widget"}[step]}))
		w.Must(same("sharing the first trace and span", []bool{m.GetTraceId() == seen[0].meta.GetTraceId(), m.GetSpanId() == seen[0].meta.GetSpanId()}, []bool{i < 4, i < 2}))
		w.Must(same("its subject", []string{m.GetCompositionMeta().GetCompositionName(), m.GetCompositionMeta().GetCompositeResourceUid()}, []string{composition, xr.UID()}))
		if text := h.JSON(got.payload); strings.Contains(text, password) || strings.Contains(text, encoded) {
			t.Errorf("a message holds the password: %s", text)
		}
	}
	w.Must(seen[0].payload.Check(h.Has("observed.composite.resource.spec.value", "old"), h.Not("credentials.login.credentialData.data.key", nil), h.Not("meta.tag", nil)))
	w.Must(seen[1].payload.Check(h.Has("desired.resources.s.resource.stringData.key", "**REDACTED**")))

	w.xrs.Create("broken", "spec: {}")
	w.Must(same("the failure is told of", strings.Contains(s.await(w.Env, "broken", 2)[1].failure, "out of order"), true))
	w.xrs.Delete("broken")

	act, operations := w.Function("act", func(*h.Call) {}), w.Kind("ops.crossplane.io/v1alpha1", "Operation").In("")
	w.FunctionRevisions().Patch(act.Name, "status: {capabilities: [operation]}")
	operations.Temporary(w.Name("op"), "spec: {mode: Pipeline, pipeline: [%s]}", act.Step("act"))
	w.Must(same("the Operation's UID", s.await(w.Env, w.Name("op"), 2)[1].meta.GetOperationMeta().GetOperationUid(), operations.Get(w.Name("op")).UID()))

	s.hung.Store(true)
	w.xrs.Patch("app", "spec: {value: slow}")
	w.widgets.Await("app-w", value("slow"))
	w.awaitLog("Cannot send to the pipeline inspector")

	server.Stop()
	w.xrs.Patch("app", "spec: {value: dead}")
	w.widgets.Await("app-w", value("dead"))
	w.awaitFunctionMetric(first, failures, "type", "request")
	w.awaitFunctionMetric(first, failures, "type", "response")
	w.xrs.Expect("app", h.Synced)
}
