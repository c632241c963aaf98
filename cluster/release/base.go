package main

import (
	"archive/zip"
	"encoding/pem"
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"

	"golang.org/x/crypto/x509roots/fallback/bundle"
)

const (
	nonroot   = 65532
	rootsFile = "etc/ssl/certs/ca-certificates.crt"
)

// baseFiles returns what a base image would supply. The CA roots are pinned by
// go.mod and the time zones by the version of Go, so none is the machine's own.
func baseFiles() (tree, error) {
	t := tree{
		"etc/passwd":        file(fmt.Appendf(nil, "root:x:0:0::/:/sbin/nologin\nnonroot:x:%[1]d:%[1]d::/home/nonroot:/sbin/nologin\n", nonroot)),
		"etc/group":         file(fmt.Appendf(nil, "root:x:0:\nnonroot:x:%d:\n", nonroot)),
		"etc/nsswitch.conf": file([]byte("hosts: files dns\n")),
		rootsFile:           file(caRoots()),
		"home/nonroot":      directory(0o700, nonroot),
		"tmp":               directory(0o1777, 0),
	}
	goroot, err := exec.Command("go", "env", "GOROOT").Output()
	if err != nil {
		return nil, fmt.Errorf("cannot ask go where its time zones are: %w", err)
	}
	zones, err := zip.OpenReader(filepath.Join(strings.TrimSpace(string(goroot)), "lib", "time", "zoneinfo.zip"))
	if err != nil {
		return nil, fmt.Errorf("cannot read Go's time zones: %w", err)
	}
	defer zones.Close() //nolint:errcheck // It was only read.
	return t, t.copyFrom(zones, "usr/share/zoneinfo")
}

// caRoots leaves out the roots that Mozilla trusts only up to a date, since a
// PEM file could only trust them without limit.
func caRoots() (data []byte) {
	for root := range bundle.Roots() {
		if root.Constraint == nil {
			data = append(data, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: root.Certificate})...)
		}
	}
	return data
}
