from openapi.generator.files import OUTPUT_DIRECTORY, render_files

for name, content in render_files().items():
    (OUTPUT_DIRECTORY / name).write_text(content, encoding="utf-8")
