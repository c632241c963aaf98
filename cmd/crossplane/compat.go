package main

import (
	"fmt"
	"strings"
	"time"
)

// unbuiltFlags turn on features that Stillplane lacks. Running without one that
// was asked for would be a silent fault.
type unbuiltFlags struct {
	EnableFunctionResponseCache bool `hidden:""`
	EnablePipelineInspector     bool `hidden:""`
	EnableExternalSecretStores  bool `hidden:""`
	EnableEnvironmentConfigs    bool `hidden:""`
}

func (f *unbuiltFlags) refuseUnbuilt() error {
	const notYet = "is not built yet"
	var problems []string
	for _, feature := range []struct {
		on        bool
		flag, why string
	}{
		{f.EnableFunctionResponseCache, "function-response-cache", notYet},
		{f.EnablePipelineInspector, "pipeline-inspector", notYet},
		{f.EnableExternalSecretStores, "external-secret-stores", "was removed in Crossplane v2"},
		{f.EnableEnvironmentConfigs, "environment-configs", "was replaced by function-environment-configs"},
	} {
		if feature.on {
			problems = append(problems, fmt.Sprintf("remove --enable-%s: the feature %s", feature.flag, feature.why))
		}
	}
	if len(problems) > 0 {
		return fmt.Errorf("cannot start; %s", strings.Join(problems, "; "))
	}
	return nil
}

// inertFlags are accepted so that the arguments of a Crossplane v1.20 or v2
// installation work unchanged, and have no effect.
type inertFlags struct {
	// What Stillplane does in another way.
	PollInterval               *time.Duration `hidden:""`
	CircuitBreakerBurst        *float64       `hidden:""`
	CircuitBreakerRefillRate   *float64       `hidden:""`
	CircuitBreakerCooldown     *time.Duration `hidden:""`
	EnableRealtimeCompositions bool           `default:"true" hidden:""`

	// Features that one line of Crossplane or both have on by default.
	EnableCompositionWebhookSchemaValidation bool `hidden:""`
	EnableCompositionRevisions               bool `hidden:""`
	EnableCompositionFunctions               bool `hidden:""`
	EnableCompositionFunctionsExtraResources bool `hidden:""`

	// Settings of unbuilt features.
	XfnCacheDir             string        `env:"XFN_CACHE_DIR" hidden:""`
	XfnCacheMaxTTL          time.Duration `env:"XFN_CACHE_MAX_TTL" hidden:""`
	PipelineInspectorSocket string        `env:"PIPELINE_INSPECTOR_SOCKET" hidden:""`
}

// notices returns a log line for each flag that was given and whose effect a
// user would miss.
func (f *inertFlags) notices() []string {
	var lines []string
	if f.CircuitBreakerBurst != nil || f.CircuitBreakerRefillRate != nil || f.CircuitBreakerCooldown != nil {
		lines = append(lines, "The --circuit-breaker-* flags have no effect: DampingPolicy replaces them")
	}
	if f.PollInterval != nil || !f.EnableRealtimeCompositions {
		lines = append(lines, "--poll-interval and --enable-realtime-compositions have no effect: XRs are watched, and polled only if annotated with crossplane.io/poll-interval")
	}
	if f.EnableCompositionWebhookSchemaValidation {
		lines = append(lines, "--enable-composition-webhook-schema-validation has no effect: it is not built yet")
	}
	return lines
}
