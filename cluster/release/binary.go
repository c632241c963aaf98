package main

import (
	"bytes"
	"cmp"
	"debug/buildinfo"
	"debug/elf"
	"fmt"
	"os"
	"slices"
)

// A binary is an executable, and the platform that Go recorded in it.
type binary struct {
	path, os, arch string
	data           []byte
}

// readBinaries sorts by platform, so that the order of arguments changes no digest.
func readBinaries(paths []string) ([]binary, error) {
	var all []binary
	for _, path := range paths {
		b, err := readBinary(path)
		if err != nil {
			return nil, err
		}
		i, found := slices.BinarySearchFunc(all, b, func(x, y binary) int {
			return cmp.Or(cmp.Compare(x.os, y.os), cmp.Compare(x.arch, y.arch))
		})
		if found {
			return nil, fmt.Errorf("%s and %s are both for %s/%s", all[i].path, path, b.os, b.arch)
		}
		all = slices.Insert(all, i, b)
	}
	return all, nil
}

func readBinary(path string) (binary, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return binary{}, err
	}
	info, err := buildinfo.Read(bytes.NewReader(data))
	if err != nil {
		return binary{}, fmt.Errorf("%s is not a Go program: %w", path, err)
	}
	settings := map[string]string{}
	for _, s := range info.Settings {
		settings[s.Key] = s.Value
	}
	return binary{path: path, os: settings["GOOS"], arch: settings["GOARCH"], data: data}, nil
}

// checkStatic refuses what could not start in an image that has no C library.
func (b binary) checkStatic() error {
	if b.os != "linux" {
		return fmt.Errorf("%s is for %s, and an image needs linux", b.path, b.os)
	}
	f, err := elf.NewFile(bytes.NewReader(b.data))
	if err != nil {
		return fmt.Errorf("cannot read %s: %w", b.path, err)
	}
	if slices.ContainsFunc(f.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }) {
		return fmt.Errorf("%s is dynamically linked; build it with CGO_ENABLED=0", b.path)
	}
	return nil
}
