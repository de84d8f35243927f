@echo off
rem Called by the other scripts, with base or an extra. It keeps .venv in step with pyproject.toml.
set "found="
if defined PYTHON call :try "%PYTHON%"
if not defined found call :try py
if not defined found call :try python
if defined found goto install
echo error: entropy-sampler needs Python 3.11 or later. Install it, or set PYTHON to it. 1>&2
exit /b 1

:try
%1 -c "import sys; sys.exit(min(sys.hexversion, 0x30B0000) != 0x30B0000)" >nul 2>nul
if not errorlevel 1 set "found=%~1"
exit /b 0

:install
"%found%" "%~dp0bootstrap.py" %1 1>&2 <nul
