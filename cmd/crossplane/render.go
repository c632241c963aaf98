package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/stillplane/stillplane/internal/render"
	"github.com/stillplane/stillplane/internal/render/engine"
	"github.com/stillplane/stillplane/internal/render/runtimes"
)

const crossplaneImage = "xpkg.crossplane.io/crossplane/crossplane"

// renderCmd prints the classic output.
type renderCmd struct {
	XR          string `arg:"" help:"File that holds the composite resource." name:"xr"`
	Composition string `arg:"" help:"File that holds the Composition."`
	Functions   string `arg:"" help:"File or directory that holds the Functions. Mode Resources needs none." optional:""`

	XRD                 string            `group:"Inputs" help:"The XR's XRD, for its defaults and its scope." placeholder:"FILE"`
	ObservedResources   []string          `group:"Inputs" help:"Composed resources that exist already, or an earlier render's output." placeholder:"PATH" sep:"none" short:"o"`
	RequiredResources   []string          `group:"Inputs" help:"Resources that functions may require." placeholder:"PATH" short:"e"`
	ExtraResources      []string          `group:"Inputs" help:"The older name of --required-resources." placeholder:"PATH"`
	RequiredSchemas     string            `group:"Inputs" help:"Directory of OpenAPI v3 documents that functions may require." placeholder:"DIR" short:"s"`
	FunctionCredentials []string          `group:"Inputs" help:"Secrets for the steps' credentials." placeholder:"PATH" sep:"none"`
	FunctionAnnotations []string          `group:"Inputs" help:"Set an annotation on every Function." placeholder:"KEY=VALUE" short:"a"`
	ContextFiles        map[string]string `group:"Inputs" help:"Put a file's YAML or JSON in the first step's context." mapsep:";" placeholder:"KEY=FILE"`
	ContextValues       map[string]string `group:"Inputs" help:"Put YAML or JSON in the first step's context." mapsep:";" placeholder:"KEY=VALUE"`

	IncludeFullXR          bool     `group:"Output" help:"Also print the XR's own spec and metadata." short:"x"`
	IncludeFunctionResults bool     `group:"Output" help:"Also print the functions' results." short:"r"`
	IncludeContext         bool     `group:"Output" help:"Also print the last step's context." short:"c"`
	Diff                   bool     `group:"Output" help:"Print what would be created, changed and deleted among --observed-resources, in place of the documents."`
	CheckSpin              bool     `group:"Output" help:"Feed the output back until it settles, and fail if it never would."`
	CRDs                   []string `group:"Output" help:"CRDs of the composed kinds, with which --check-spin also warns of lists that writers could fight over." name:"crds" placeholder:"PATH" sep:"none"`

	CrossplaneBinary        string `group:"Another engine" help:"Have this binary render, and print as composition render does." placeholder:"FILE" xor:"engine,network"`
	CrossplaneImage         string `group:"Another engine" help:"The same, with an image." placeholder:"IMAGE" xor:"engine"`
	CrossplaneVersion       string `group:"Another engine" help:"The same, with a release of Crossplane's image." placeholder:"TAG" xor:"engine"`
	CrossplaneDockerNetwork string `group:"Another engine" help:"Docker network for that image, and for functions that name none." placeholder:"NAME" xor:"network"`

	Readiness string        `default:"truthful" enum:"truthful,strict" help:"As for core start: strict never finds a ProviderConfig ready."`
	Timeout   time.Duration `default:"1m" help:"Give up after this long, image pulls included."`
	Config    string        `help:"Crossplane's CLI keeps settings there that render does not use." hidden:""`
}

type compositionCmd struct {
	Render currentRenderCmd `cmd:"" help:"Print what a Composition makes of an XR, as Crossplane's CLI has since v2.3."`
}

type currentRenderCmd struct {
	Flags renderCmd `embed:""`
}

type alphaCmd struct {
	Render struct {
		XR renderCmd `cmd:"" help:"The same as render." name:"xr"`
	} `cmd:"" help:"Render without a cluster."`
}

func (c *currentRenderCmd) Validate() error { return c.Flags.Validate() }

// Validate is called by kong, which makes its errors usage errors.
func (c *renderCmd) Validate() error {
	for _, pair := range c.FunctionAnnotations {
		if !strings.Contains(pair, "=") {
			return fmt.Errorf("--function-annotations: %q is not KEY=VALUE", pair)
		}
	}
	if len(c.CRDs) > 0 && !c.CheckSpin {
		return errors.New("--crds has an effect only with --check-spin")
	}
	return nil
}

func (c *renderCmd) Run(debug debugFlag) error        { return c.run(debug, false) }
func (c *currentRenderCmd) Run(debug debugFlag) error { return c.Flags.run(debug, true) }

func withTimeoutFlag(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, timeout, fmt.Errorf("%w after %s; --timeout allows more", context.DeadlineExceeded, timeout))
}

func (c *renderCmd) run(debug debugFlag, current bool) error {
	request, functions, err := c.files().Load()
	if err != nil {
		return err
	}
	kinds, err := render.ReadKinds(c.CRDs)
	if err != nil {
		return err
	}
	job := c.job(functions)

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	ctx, cancel := withTimeoutFlag(ctx, c.Timeout)
	defer cancel()
	// A reader that has gone, as under "| head", must not stop the cleanup.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	set := &runtimes.Set{Messages: os.Stderr, Verbose: bool(debug)}
	defer set.Stop()
	if err := set.Start(ctx, functions); err != nil {
		return err
	}
	out, err := c.render(ctx, request, set, job, current)
	if err != nil {
		return err
	}
	warn(out.Warnings)
	if c.CheckSpin {
		report, err := request.CheckSpin(ctx, set.Run, kinds)
		if err != nil {
			return err
		}
		warn(report.Warnings)
		if err := report.Err(); err != nil {
			return err
		}
		fmt.Fprintf(os.Stderr, "crossplane: no loop: pass %d changes nothing\n", report.Passes)
	}
	return c.print(request, out)
}

func (c *renderCmd) files() render.Files {
	annotations := map[string]string{}
	for _, pair := range c.FunctionAnnotations {
		key, value, _ := strings.Cut(pair, "=")
		annotations[key] = value
	}
	return render.Files{
		XR: c.XR, Composition: c.Composition, XRD: c.XRD, Functions: c.Functions, Schemas: c.RequiredSchemas,
		Observed: c.ObservedResources, Required: append(c.RequiredResources, c.ExtraResources...), Credentials: c.FunctionCredentials,
		ContextFiles: c.ContextFiles, ContextValues: c.ContextValues, Annotations: annotations, StrictReadiness: c.Readiness == "strict",
	}
}

// job returns the other engine, if any, and puts the functions on its network.
func (c *renderCmd) job(functions []runtimes.Function) runtimes.Job {
	job := runtimes.Job{Binary: c.CrossplaneBinary, Image: c.CrossplaneImage, Network: c.CrossplaneDockerNetwork}
	if c.CrossplaneVersion != "" {
		job.Image = crossplaneImage + ":" + c.CrossplaneVersion
	}
	for _, f := range functions {
		if job.Image != "" {
			job.Network = cmp.Or(job.Network, f.Network)
		}
	}
	for i := range functions {
		functions[i].Network = cmp.Or(functions[i].Network, job.Network)
	}
	return job
}

func (c *renderCmd) render(ctx context.Context, r *render.Request, set *runtimes.Set, job runtimes.Job, current bool) (_ *render.Output, err error) {
	format := render.Format{FullXR: c.IncludeFullXR, Results: c.IncludeFunctionResults, Context: c.IncludeContext}
	external := job.Binary != "" || job.Image != ""
	if !current && !external {
		return r.Classic(ctx, set.Run, format)
	}
	r.AdoptObserved()
	var outcome *render.Outcome
	if external {
		outcome, err = engine.Call(ctx, job, set, r, format.Context)
	} else {
		outcome, err = r.Reconcile(ctx, set.Run)
	}
	if err != nil {
		return nil, err
	}
	return r.Current(outcome, format)
}

func (c *renderCmd) print(r *render.Request, out *render.Output) (err error) {
	var text []byte
	if c.Diff {
		text = r.Diff(out)
	} else if text, err = out.YAML(); err != nil {
		return err
	}
	if _, err := os.Stdout.Write(text); err != nil && !errors.Is(err, syscall.EPIPE) {
		return fmt.Errorf("cannot print the output: %w", err)
	}
	return nil
}

func warn(warnings []string) {
	for _, w := range warnings {
		fmt.Fprintln(os.Stderr, "crossplane: warning:", w)
	}
}
