"""MkDocs hook that gives the site the repository's directory layout.

The pages link to files outside docs/, such as the changelog and the reports. With the same layout,
each relative link works both on the site and in a repository's web view.
"""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

SOURCE_PATTERNS = (
    "README.md",
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    "CITATION.cff",
    "LICENSE",
    "docs/**/*.md",
    "docs/images/*",
    "reports/README.md",
    "reports/*/tables/*.md",
    "reports/*/tables/*.png",
)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Replace the files of docs/ with those that match SOURCE_PATTERNS, and keep the theme's."""
    root = Path(config.config_file_path).parent
    site_files = [file for file in files if file.src_dir != config.docs_dir]
    for pattern in SOURCE_PATTERNS:
        for path in sorted(root.glob(pattern)):
            relative_path = path.relative_to(root).as_posix()
            site_files.append(
                File(relative_path, str(root), config.site_dir, config.use_directory_urls)
            )
    return Files(site_files)
