import re
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[1] / "examples" / "quickstart.py"


def test_the_quickstart_ends_with_an_accurate_champion(tmp_path):
    done = subprocess.run([sys.executable, SCRIPT], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "@champion goes to version" in done.stdout
    assert float(re.search(r"Test accuracy: ([\d.]+)%", done.stdout)[1]) > 94
