// Package render tests the render commands of the built binary.
package render

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	fnv1 "github.com/crossplane/function-sdk-go/proto/v1"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"
	"sigs.k8s.io/yaml"

	h "github.com/stillplane/stillplane/test/harness"
)

var (
	suite h.Suite
	// scratch outlives the tests, and binary is the one under test.
	scratch, binary string
)

func TestMain(m *testing.M) {
	code, err := runAll(m)
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		code = 1
	}
	os.Exit(code)
}

func runAll(m *testing.M) (code int, err error) {
	if scratch, err = os.MkdirTemp("", "stillplane-render-"); err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(scratch)) }()
	if binary = os.Getenv("STILLPLANE_BINARY"); binary == "" {
		if binary, err = build("../../cmd/crossplane"); err != nil {
			return 0, err
		}
	}
	if binary, err = filepath.Abs(binary); err != nil {
		return 0, err
	}
	if err := os.Setenv("STILLPLANE_BINARY", binary); err != nil {
		return 0, err
	}
	return suite.Run(m), nil
}

func build(pkg string) (string, error) {
	path := filepath.Join(scratch, filepath.Base(pkg))
	if out, err := exec.Command("go", "build", "-o", path, pkg).CombinedOutput(); err != nil {
		return "", fmt.Errorf("cannot build %s: %w\n%s", pkg, err, out)
	}
	return path, nil
}

// A call is one request to a test's function, and the response being built.
type call struct {
	req *fnv1.RunFunctionRequest
	rsp *fnv1.RunFunctionResponse
	xr  h.Object
}

func parse(format string, args ...any) h.Object {
	var o h.Object
	if err := yaml.Unmarshal(fmt.Appendf(nil, format, args...), &o); err != nil {
		panic(err)
	}
	return o
}

func toStruct(format string, args ...any) *structpb.Struct {
	s, err := structpb.NewStruct(parse(format, args...))
	if err != nil {
		panic(err)
	}
	return s
}

// compose desires a resource, given as the inside of a YAML flow mapping.
func (c *call) compose(name, format string, args ...any) *fnv1.Resource {
	c.rsp.Desired.Resources[name] = &fnv1.Resource{Resource: toStruct("{"+format+"}", args...)}
	return c.rsp.Desired.Resources[name]
}

// widget desires a Widget with a spec.
func (c *call) widget(name, format string, args ...any) *fnv1.Resource {
	return c.compose(name, "apiVersion: example.org/v1, kind: Widget, spec: {"+format+"}", args...)
}

func (c *call) status(format string, args ...any) {
	c.rsp.Desired.Composite.Resource = toStruct("status: {"+format+"}", args...)
}

// observed returns nil for a resource that is not.
func (c *call) observed(name string) h.Object {
	if r := c.req.GetObserved().GetResources()[name]; r != nil {
		return r.GetResource().AsMap()
	}
	return nil
}

// A function passes on the desired state and the context, unless it changes them.
type function func(*call)

func (f function) answer(req *fnv1.RunFunctionRequest) *fnv1.RunFunctionResponse {
	desired := &fnv1.State{Composite: &fnv1.Resource{}, Resources: map[string]*fnv1.Resource{}}
	proto.Merge(desired, req.GetDesired())
	c := &call{req: req, rsp: &fnv1.RunFunctionResponse{Desired: desired, Context: req.GetContext()}, xr: req.GetObserved().GetComposite().GetResource().AsMap()}
	f(c)
	return c.rsp
}

type server struct {
	fnv1.UnimplementedFunctionRunnerServiceServer
	function
}

func (s server) RunFunction(_ context.Context, req *fnv1.RunFunctionRequest) (*fnv1.RunFunctionResponse, error) {
	return s.answer(req), nil
}

// serve runs a function on loopback until stop is called or the test ends.
func serve(tb testing.TB, f function) (address string, stop func()) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		panic(err)
	}
	s := grpc.NewServer()
	fnv1.RegisterFunctionRunnerServiceServer(s, server{function: f})
	go func() { _ = s.Serve(l) }()
	tb.Cleanup(s.Stop)
	return l.Addr().String(), s.Stop
}

func oneWidget(c *call) { c.widget("w", "size: %d", c.xr.Int("spec.size")) }

const xrFile = `apiVersion: example.org/v1
kind: App
metadata:
  name: app
spec:
  size: 2
`

const compositionFile = `apiVersion: apiextensions.crossplane.io/v1
kind: Composition
metadata:
  name: main
spec:
  compositeTypeRef:
    apiVersion: example.org/v1
    kind: App
  mode: Pipeline
  pipeline:
  - step: one
    functionRef:
      name: fn
`

const secondStep = "  - {step: two, functionRef: {name: other}}\n"

// functionDocument takes annotations as "key: value", without their prefix.
func functionDocument(name, image string, annotations ...string) string {
	text := fmt.Sprintf("---\napiVersion: pkg.crossplane.io/v1\nkind: Function\nmetadata:\n  name: %s\n  annotations:\n", name)
	for _, a := range annotations {
		text += "    render.crossplane.io/" + a + "\n"
	}
	return text + fmt.Sprintf("spec:\n  package: %q\n", image)
}

func running(name, address string) string {
	return functionDocument(name, "", "runtime: Development", "runtime-development-target: "+address)
}

// A project is a directory with xr.yaml, composition.yaml and functions.yaml.
type project struct {
	testing.TB
	dir string
	env []string
}

// newProject has a step for each function, of which there are at most two. It
// keeps the binary from the user's own Docker, credentials and cache.
func newProject(tb testing.TB, functions ...function) *project {
	if t, ok := tb.(*testing.T); ok {
		t.Parallel()
	}
	p := &project{TB: tb, dir: tb.TempDir()}
	p.env = []string{"HOME=" + p.dir, "XDG_CACHE_HOME=" + p.path("cache"), "DOCKER_CONFIG=" + p.path("docker"), "DOCKER_HOST=unix://" + filepath.Join(scratch, "absent.sock")}
	p.write("xr.yaml", xrFile)
	p.write("composition.yaml", compositionFile)
	listed := ""
	for i, f := range functions {
		address, _ := serve(tb, f)
		listed += running([]string{"fn", "other"}[i], address)
	}
	p.write("functions.yaml", listed)
	if len(functions) == 2 {
		p.write("composition.yaml", compositionFile+secondStep)
	}
	return p
}

func (p *project) must(err error) {
	p.Helper()
	if err != nil {
		p.Fatal(err)
	}
}

func (p *project) path(name string) string { return filepath.Join(p.dir, name) }

func (p *project) write(name, text string) {
	p.Helper()
	p.must(os.MkdirAll(filepath.Dir(p.path(name)), 0o700))
	p.must(os.WriteFile(p.path(name), []byte(text), 0o600))
}

// An invocation is a command that is started, and how it ended.
type invocation struct {
	*project
	cmd            *exec.Cmd
	stdout, stderr bytes.Buffer
}

// command splits its arguments at spaces. FILES stands for the three files.
func (p *project) command(program, arguments string) *invocation {
	args := strings.Fields(strings.Replace(arguments, "FILES", "xr.yaml composition.yaml functions.yaml", 1))
	in := &invocation{project: p, cmd: exec.CommandContext(p.Context(), program, args...)}
	in.cmd.Dir, in.cmd.Env, in.cmd.Stdout, in.cmd.Stderr = p.dir, p.env, &in.stdout, &in.stderr
	return in
}

func (p *project) run(arguments string) *invocation { return p.command(binary, arguments) }

func (in *invocation) start() *invocation {
	in.Helper()
	in.must(in.cmd.Start())
	return in
}

// exits runs the command to its end, and checks its code and its stderr.
func (in *invocation) exits(code int, texts ...string) *invocation {
	in.Helper()
	if in.cmd.Process == nil {
		in.start()
	}
	err := in.cmd.Wait()
	if in.cmd.ProcessState.ExitCode() != code {
		in.Fatalf("%q: want exit status %d, got %v\n%s", in.cmd.Args[1:], code, err, &in.stderr)
	}
	in.contains(in.stderr.String(), texts...)
	return in
}

// fails also checks that no document was printed.
func (in *invocation) fails(texts ...string) {
	in.Helper()
	if in.exits(1, append(texts, "crossplane: error: ")...).stdout.Len() > 0 {
		in.Errorf("a failure printed:\n%s", &in.stdout)
	}
}

func (in *invocation) output(stderr ...string) string {
	in.Helper()
	return in.exits(0, stderr...).stdout.String()
}

func (in *invocation) documents(stderr ...string) []h.Object {
	in.Helper()
	var all []h.Object
	for _, text := range strings.Split("\n"+in.output(stderr...), "\n---\n")[1:] {
		all = append(all, parse("%s", text))
	}
	return all
}

func (p *project) contains(got string, texts ...string) {
	p.Helper()
	for _, text := range texts {
		if !strings.Contains(got, text) {
			p.Errorf("want %q in:\n%s", text, got)
		}
	}
}

func (p *project) equal(got, want string) {
	p.Helper()
	if got != want {
		p.Errorf("got:\n%s\nwant:\n%s", got, want)
	}
}

func (p *project) check(o h.Object, checks ...h.Check) {
	p.Helper()
	for _, check := range checks {
		if err := o.Check(check); err != nil {
			p.Error(err)
		}
	}
}

func (p *project) eventually(f func() error) {
	p.Helper()
	(&h.Env{T: p.TB}).Eventually(f)
}
