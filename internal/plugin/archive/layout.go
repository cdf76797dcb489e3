package archive

import (
	"archive/tar"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path"

	imagev1 "github.com/google/go-containerregistry/pkg/v1"
)

// layout has the files of an OCI image layout, by path.
type layout map[string][]byte

func readLayout(archive io.Reader) (layout, error) {
	l, files, size := layout{}, tar.NewReader(archive), int64(0)
	for {
		header, err := files.Next()
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil && len(l) == 0 {
			return nil, fmt.Errorf("it is not a plain tar archive (%w); %w", err, errWrong)
		}
		if err != nil {
			return nil, fmt.Errorf("%w, so %w", err, errDamaged)
		}
		// Each file counts with its header, so that their number is bounded too.
		if size += min(header.Size, MaxSize) + 512; size > MaxSize {
			return nil, fmt.Errorf("it is larger than %d MiB; %w", MaxSize>>20, errWrong)
		}
		if l[path.Clean(header.Name)], err = io.ReadAll(files); err != nil {
			return nil, fmt.Errorf("%w in %q, so %w", err, header.Name, errDamaged)
		}
	}
	if l["index.json"] == nil {
		return nil, fmt.Errorf("it has no index.json, so it is no OCI image archive, or was cut short; %w", errWrong)
	}
	return l, nil
}

func (l layout) blob(digest imagev1.Hash) ([]byte, error) {
	content, found := l[path.Join("blobs", digest.Algorithm, digest.Hex)]
	if !found {
		return nil, fmt.Errorf("it lacks %s, so %w", digest, errDamaged)
	}
	if fmt.Sprintf("%x", sha256.Sum256(content)) != digest.Hex {
		return nil, fmt.Errorf("%s does not match its checksum, so %w", digest, errDamaged)
	}
	return content, nil
}

func (l layout) decode(digest imagev1.Hash, into any) error {
	content, err := l.blob(digest)
	if err != nil {
		return err
	}
	if err := json.Unmarshal(content, into); err != nil {
		return fmt.Errorf("%s: %w; %w", digest, err, errWrong)
	}
	return nil
}

// manifests returns those that an index leads to, each once, though it may have several names.
func (l layout) manifests(index []byte) ([]imagev1.Manifest, error) {
	var top imagev1.IndexManifest
	if err := json.Unmarshal(index, &top); err != nil {
		return nil, fmt.Errorf("its index cannot be read (%w), so %w", err, errDamaged)
	}
	var manifests []imagev1.Manifest
	seen := map[imagev1.Hash]bool{}
	for queue := top.Manifests; len(queue) > 0; queue = queue[1:] {
		entry := queue[0]
		if seen[entry.Digest] {
			continue
		}
		seen[entry.Digest] = true
		if entry.MediaType.IsIndex() {
			var inner imagev1.IndexManifest
			if err := l.decode(entry.Digest, &inner); err != nil {
				return nil, err
			}
			queue = append(queue, inner.Manifests...)
			continue
		}
		var manifest imagev1.Manifest
		if err := l.decode(entry.Digest, &manifest); err != nil {
			return nil, err
		}
		manifests = append(manifests, manifest)
	}
	return manifests, nil
}
