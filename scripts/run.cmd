@echo off
rem Runs entropy-sampler from this checkout on Windows, making its environment first if need be.
setlocal
set "extra=base"
if "%~1"=="tune" set "extra=tune"
if "%~1"=="profile" set "extra=profile"
call "%~dp0env.cmd" %extra%
if errorlevel 1 exit /b 1
"%~dp0..\.venv\Scripts\python.exe" "%~dp0..\cli.py" %*
