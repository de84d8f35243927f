@echo off
rem Runs the tests on Windows. It takes the same arguments as scripts/test.
setlocal
call "%~dp0env.cmd" dev
if errorlevel 1 exit /b 1
cd /d "%~dp0.."
.venv\Scripts\python.exe -X utf8 -m pytest %*
