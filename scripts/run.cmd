@echo off
rem Runs entropy-sampler from this checkout on Windows, making its environment first if need be.
setlocal
set "root=%~dp0.."
set "python=%root%\.venv\Scripts\python.exe"
set "extra="
if "%~1"=="tune" set "extra=[tune]"
set "stamp=%root%\.venv\installed%extra%.toml"
fc /b "%root%\pyproject.toml" "%stamp%" >nul 2>&1 && goto run
if not exist "%python%" py -3 -m venv "%root%\.venv" || exit /b 1
"%python%" -m pip install --quiet --editable "%root%%extra%" 1>&2 || exit /b 1
copy /y "%root%\pyproject.toml" "%stamp%" >nul
:run
"%python%" "%root%\cli.py" %*
