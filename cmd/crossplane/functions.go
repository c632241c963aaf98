package main

import (
	"errors"
	"time"

	ctrl "sigs.k8s.io/controller-runtime"
	ctrlmetrics "sigs.k8s.io/controller-runtime/pkg/metrics"

	"github.com/stillplane/stillplane/internal/xfn"
)

// stepFlags are the part of "core start" that every step of a pipeline goes through.
type stepFlags struct {
	EnableFunctionResponseCache bool          `help:"Keep each step's response on disk for its TTL."`
	XfnCacheDir                 string        `default:"/cache/xfn" env:"XFN_CACHE_DIR" help:"Directory that responses are kept in."`
	XfnCacheMaxTTL              time.Duration `default:"24h" env:"XFN_CACHE_MAX_TTL" help:"Longest that a response is kept; 0 is no limit."`

	EnablePipelineInspector bool   `help:"Send each step's request and response, less their secrets, to a sidecar."`
	PipelineInspectorSocket string `default:"/var/run/pipeline-inspector/socket" env:"PIPELINE_INSPECTOR_SOCKET" help:"Unix socket of that sidecar."`
}

func (f *stepFlags) validatePipelines() error {
	switch {
	case f.XfnCacheMaxTTL < 0:
		return errors.New("--xfn-cache-max-ttl must not be negative")
	case f.EnableFunctionResponseCache && f.XfnCacheDir == "":
		return errors.New("--enable-function-response-cache needs --xfn-cache-dir")
	case f.EnablePipelineInspector && f.PipelineInspectorSocket == "":
		return errors.New("--enable-pipeline-inspector needs --pipeline-inspector-socket")
	}
	return nil
}

// pipelines adds to mgr the cache and the inspector, if they are turned on.
func (f *stepFlags) pipelines(mgr ctrl.Manager) (p xfn.Pipelines, err error) {
	if f.EnableFunctionResponseCache {
		p.Cache = xfn.NewCache(f.XfnCacheDir, f.XfnCacheMaxTTL, mgr.GetLogger(), ctrlmetrics.Registry)
		err = mgr.Add(p.Cache)
	}
	if f.EnablePipelineInspector {
		p.Inspector = xfn.NewInspector(f.PipelineInspectorSocket, mgr.GetLogger(), ctrlmetrics.Registry)
		err = errors.Join(err, mgr.Add(p.Inspector))
	}
	return p, err
}
