//go:build linux

// Package image tests the image and the chart together: helm installs on a real
// API server, and a stand-in for the kubelet runs the Deployments' containers.
//
// STILLPLANE_CHART names another chart to install, such as Crossplane's own.
// STILLPLANE_IMAGE names an archive from "make image"; the default is one made
// from the checkout with Go's ordinary build cache.
package image

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"
)

const (
	checkout = "../.."
	ourChart = checkout + "/cluster/charts/stillplane"
)

var (
	chart = cmp.Or(os.Getenv("STILLPLANE_CHART"), ourChart)
	// scratch has a short path, as those of Unix sockets must.
	scratch string
)

func TestMain(m *testing.M) {
	var err error
	if scratch, err = os.MkdirTemp("", "stillplane-"); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	defer os.RemoveAll(scratch) //nolint:errcheck // The tests' result stands.
	m.Run()
}

// need skips a test that this machine cannot run, unless that is forbidden.
func need(t testing.TB, what string, err error) {
	t.Helper()
	if err != nil && os.Getenv("STILLPLANE_NO_SKIP") != "" {
		t.Fatalf("this test needs %s: %v", what, err)
	}
	if err != nil {
		t.Skipf("this test needs %s: %v", what, err)
	}
}

// helm runs helm with values, and with none of the user's settings or clusters.
func helm(t testing.TB, kubeconfig, values string, args ...string) (string, error) {
	t.Helper()
	path, err := exec.LookPath("helm")
	need(t, "helm", err)
	cmd := exec.CommandContext(t.Context(), path, append(args, "--values=-")...)
	cmd.Env = []string{"HOME=" + t.TempDir(), "KUBECONFIG=" + cmp.Or(kubeconfig, os.DevNull)}
	cmd.Stdin = strings.NewReader(values)
	return output(cmd)
}

// output puts what a failed command printed into its error.
func output(cmd *exec.Cmd) (string, error) {
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s: %w\n%s%s", cmd, err, out, &stderr)
	}
	return string(out), nil
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}
